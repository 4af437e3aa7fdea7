package soak

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"sync"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// A store begins with bytes that never change, which every visitor reads. Slots follow,
// and each visitor writes to one.
const (
	fixedSize = 8 << 20
	slotSize  = 768 << 10
	slots     = 16
	storeSize = fixedSize + slots*slotSize
)

var fixedBytes = sync.OnceValue(func() []byte { return testbed.Bytes(0, fixedSize) })

// A Store is one pinned mapping, all of which is a window on each visitor's connection.
type Store struct {
	transport *conn.Transport
	memory    conn.Buffer
	free      chan int // It holds the offsets of the slots that have no visitor.
}

// NewStore allocates and pins a store.
func NewStore(ctx context.Context, t *conn.Transport) (*Store, error) {
	memory, err := t.Alloc(storeSize)
	if err != nil {
		return nil, err
	}
	if err := t.Pin(ctx, memory); err != nil {
		return nil, errors.Join(err, memory.Release())
	}
	copy(memory.Bytes(), fixedBytes())
	s := &Store{t, memory, make(chan int, slots)}
	for slot := range slots {
		s.free <- fixedSize + slot*slotSize
	}
	return s, nil
}

// Close releases the store, once the visitors that have a slot have left.
func (s *Store) Close() error {
	for range slots {
		<-s.free
	}
	return s.memory.Release()
}

// Host serves the [Visit] at the other end of c, and closes c.
func (s *Store) Host(ctx context.Context, c *conn.MessageConn, seed uint64, limits Limits) error {
	select {
	case slot := <-s.free:
		defer func() { s.free <- slot }() // By then the window is revoked.
		return endVisit(c, seed, "host", s.host(ctx, c, slot, seed, limits))
	case <-ctx.Done():
		return endVisit(c, seed, "host", ctx.Err())
	}
}

func (s *Store) host(ctx context.Context, c *conn.MessageConn, slot int, seed uint64, limits Limits) error {
	own := s.memory.Bytes()[slot:][:slotSize]
	clear(own)
	view := s.memory.Slice(0, storeSize)
	w, err := c.Expose(ctx, view, conn.MayGet|conn.MayPut)
	if err != nil {
		return errors.Join(err, view.Release())
	}
	welcome, _ := w.Handle().AppendBinary(binary.BigEndian.AppendUint32(nil, uint32(slot)))
	if err := c.Send(ctx, welcome); err != nil {
		return err
	}
	if err := together(ctx, mailJobs(s.transport, c, seed, 1, limits)...); err != nil {
		return err
	}
	// The visitor's batches go on after this, and so must its last messages.
	if err := c.CloseWrite(); err != nil {
		return err
	}

	var sum [4]byte
	if _, err := c.ReceiveInto(ctx, sum[:]); err != nil {
		return err
	}
	if binary.BigEndian.Uint32(sum[:]) != crc32.ChecksumIEEE(own) {
		return errors.New("wrong data: the slot does not hold what its visitor wrote")
	}
	return expectEnd(ctx, c)
}

func expectEnd(ctx context.Context, c *conn.MessageConn) error {
	if _, err := c.ReceiveInto(ctx, nil); !errors.Is(err, io.EOF) {
		return fmt.Errorf("no clean end: %w", err)
	}
	return nil
}

// endVisit closes c, which may give up waiting as in [Close], and describes any error.
func endVisit(c *conn.MessageConn, seed uint64, role string, err error) error {
	info, stats := c.Info(), c.Stats()
	if closeErr := c.Close(); err == nil && !errors.Is(closeErr, os.ErrDeadlineExceeded) {
		err = closeErr
	}
	if err != nil {
		return fmt.Errorf("visit %d, %s: %w (%+v, %+v)", seed, role, err, info, stats)
	}
	return nil
}
