package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/soak"
)

// storeAddress is where a host listens for visits to its store.
func (s *deviceSoak) storeAddress(host int) string {
	return netip.AddrPortFrom(s.addr(host), uint16(s.port+2)).String()
}

// openStore pins a store that lasts through every fault, and hosts the peer's visits.
func (s *deviceSoak) openStore(ctx context.Context, t *conn.Transport) (closeStore func(), err error) {
	store, err := soak.NewStore(ctx, t)
	if err != nil {
		return nil, err
	}
	l, err := t.ListenMessages("tcp", s.storeAddress(s.host))
	if err != nil {
		return nil, errors.Join(err, store.Close())
	}
	go func() {
		for {
			c, err := l.Accept()
			if errors.Is(err, net.ErrClosed) || !s.check(err) {
				return
			}
			go s.answerVisit(ctx, store, c)
		}
	}()
	return func() { s.check(store.Close()) }, nil
}

func (s *deviceSoak) answerVisit(ctx context.Context, store *soak.Store, c *conn.MessageConn) {
	var introduction [8]byte
	if _, err := c.ReceiveInto(ctx, introduction[:]); err != nil {
		_ = c.Close() // The dialler reports the failure itself.
		return
	}
	s.served.Add(1)
	defer s.served.Done()
	seed := binary.BigEndian.Uint64(introduction[:])
	s.check(store.Host(ctx, c, seed, s.limits(seed)))
}

// dialStore outwaits faults on rails, as dial does.
func (s *deviceSoak) dialStore(ctx context.Context) (*conn.Transport, *conn.MessageConn, error) {
	for {
		t, err := s.dialler()
		if err != nil {
			return nil, nil, err
		}
		c, err := t.DialMessages(ctx, "tcp", s.storeAddress(3-s.host))
		if err == nil || !s.rails || !sleep(ctx, 500*time.Millisecond) {
			return t, c, err
		}
	}
}

// visit makes one visit to the peer's store, and reports whether the device moved any of it.
// On two guests' rails that takes a striped batch.
func (s *deviceSoak) visit(ctx context.Context, seed uint64) (onDevice bool, err error) {
	dialling, cancel := context.WithTimeout(ctx, s.stall)
	defer cancel()
	t, c, err := s.dialStore(dialling)
	if err != nil {
		return false, err
	}
	if err := c.Send(dialling, binary.BigEndian.AppendUint64(nil, seed)); err != nil {
		return false, errors.Join(err, c.Close())
	}
	tally, err := soak.Visit(ctx, t, c, seed, s.limits(seed))
	moved := c.Stats().OneSided.Bytes
	s.visits.Add(1)
	s.batches.Add(tally.Whole)
	s.striped.Add(tally.Striped)
	s.cancelled.Add(tally.Cancelled)
	s.oneSided.Add(moved)
	if s.rails && s.host != 0 {
		return tally.Striped > 0, err
	}
	return moved > 0, err
}

// visitOnDevice fails unless the device serves the peer's store again after the faults.
func (s *deviceSoak) visitOnDevice(ctx context.Context) error {
	for seed, began := s.seed, time.Now(); time.Since(began) < s.stall; seed++ {
		if onDevice, err := s.visit(ctx, seed); onDevice || err != nil {
			return err
		}
	}
	return fmt.Errorf("the device has not served the peer's store for %v", s.stall)
}
