package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/soak"
)

// A deviceSoak is one device's listener, diallers and faults.
type deviceSoak struct {
	options
	index  int
	device string
	peer   string
	log    *log.Logger
	fail   func(error)

	mu         sync.Mutex
	transports []*conn.Transport // The first is the listener's. The rest have dialled.
	renewed    time.Time

	served     sync.WaitGroup
	peerLinked chan struct{}
	peerDone   chan struct{}

	conversations, onRDMA, tails, bytes           atomic.Int64
	visits, batches, striped, cancelled, oneSided atomic.Int64
}

func newDeviceSoak(o options, index int, logger *log.Logger, fail func(error)) *deviceSoak {
	o.port += 3 * index
	s := &deviceSoak{options: o, index: index, device: o.devices[index], log: logger, fail: fail,
		peerLinked: make(chan struct{}), peerDone: make(chan struct{})}
	s.peer = netip.AddrPortFrom(s.addr(3-o.host), uint16(o.port)).String()
	return s
}

func (s *deviceSoak) addr(host int) netip.Addr {
	if links := s.links(); len(links) > 0 && s.host != 0 {
		return links[0].Addr(host)
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// rand returns a source of its own for each job on each device of each host.
func (s *deviceSoak) rand(job int) *rand.Rand {
	return rand.New(rand.NewPCG(s.seed, uint64(job<<16|s.index<<8|s.host)))
}

// check fails the soak if err is not nil, and reports whether it is nil.
func (s *deviceSoak) check(err error) bool {
	if err != nil {
		s.fail(err)
	}
	return err == nil
}

func (s *deviceSoak) run(ctx context.Context) {
	server, err := conn.NewTransport(conn.Config{Device: s.device, RDMAPort: s.port + 1})
	if !s.check(err) {
		return
	}
	s.transports = append(s.transports, server)
	defer s.close()
	defer context.AfterFunc(ctx, s.close)()
	l, err := server.Listen("tcp", netip.AddrPortFrom(s.addr(s.host), uint16(s.port)).String())
	if !s.check(err) {
		return
	}
	closeStore, err := s.openStore(ctx, server)
	if !s.check(err) {
		return
	}
	defer closeStore()
	go s.serve(l)
	line, err := s.dialLifeline(ctx)
	if !s.check(err) || !await(ctx, s.peerLinked) {
		return
	}

	running, stop := context.WithTimeout(ctx, s.duration)
	defer stop()
	var jobs sync.WaitGroup
	jobs.Go(func() { s.causeFaults(running, s.rand(0)) })
	jobs.Go(func() { s.bidFarewells(ctx, running, s.rand(1+s.conns)) })
	for job := range s.conns {
		jobs.Go(func() {
			for r := s.rand(1 + job); running.Err() == nil; {
				s.check(s.converse(ctx, r.Uint64()|1))
			}
		})
	}
	for job := range (s.conns + 1) / 2 {
		jobs.Go(func() {
			for r := s.rand(2 + s.conns + job); running.Err() == nil; {
				_, err := s.visit(ctx, r.Uint64())
				s.check(err)
			}
		})
	}
	for sleep(running, time.Minute) {
		s.report(line)
	}
	jobs.Wait()
	if ctx.Err() == nil && s.check(s.visitOnDevice(ctx)) && s.check(s.finish(ctx, line)) && await(ctx, s.peerDone) {
		s.report(line)
		if s.onRDMA.Load() == 0 {
			s.fail(errors.New("no conversation was on RDMA"))
		}
	}
}

func (s *deviceSoak) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.transports {
		_ = t.Close() // The peer has checked what arrived.
	}
}

func (s *deviceSoak) report(line *lifeline) {
	s.mu.Lock()
	stats := s.transports[0].Stats()
	s.mu.Unlock()
	own, _ := conn.StatsOf(line.conn)
	s.log.Printf("%s: %d conversations dialled, %d on RDMA; %d tails to a frozen peer; %d MiB checked; served: %d MiB eagerly, %d by rendezvous, %d by TCP, fallbacks %v, failovers %v, %d moves to RDMA; "+
		"the lifeline has failed over %d times; %d KiB pinned",
		s.device, s.conversations.Load(), s.onRDMA.Load(), s.tails.Load(), s.bytes.Load()>>20, stats.Total.Eager.Bytes>>20,
		stats.Total.Rendezvous.Bytes>>20, stats.Total.TCP.Bytes>>20, stats.Fallbacks, stats.Failovers, stats.Total.MovesToRDMA, own.Failovers, stats.Pinned>>10)
	s.log.Printf("%s: %d visits to the peer's store, with %d whole batches (%d striped) and %d cancelled; %d MiB moved by the device",
		s.device, s.visits.Load(), s.batches.Load(), s.striped.Load(), s.cancelled.Load(), s.oneSided.Load()>>20)
}

// dialler returns a Transport that is only seconds old, so that the Config varies. Its
// connections begin on TCP if it is lazy, or if they are dialled during a fault.
func (s *deviceSoak) dialler() (*conn.Transport, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.transports); time.Since(s.renewed) > 3*time.Second {
		cfg := conn.Config{
			Device: s.device, EagerLimit: []int{0, 1 << 10, 1 << 20}[n%3], Spin: []time.Duration{0, -1}[n%2], LazyRDMA: n%5 == 2,
		}
		if s.rails && n%5 < 2 {
			// The two hosts' faults may take both rails, one after another.
			cfg.Mode, cfg.PathTimeout = conn.RequireRDMA, s.stall
		}
		t, err := conn.NewTransport(cfg)
		if err != nil {
			return nil, err
		}
		s.transports, s.renewed = append(s.transports, t), time.Now()
	}
	return s.transports[len(s.transports)-1], nil
}

// dial tries again if the two ends have taken each other for plain TCP, as they do
// when they are too busy to answer in time. That eases the load until RDMA is used.
// On rails it also outwaits a fault that leaves TCP no path, or a strict dial no rail.
func (s *deviceSoak) dial(ctx context.Context) (net.Conn, conn.Info, error) {
	for began := time.Now(); ; time.Sleep(500 * time.Millisecond) {
		t, err := s.dialler()
		if err != nil {
			return nil, conn.Info{}, err
		}
		c, err := t.DialContext(ctx, "tcp", s.peer)
		info, _ := conn.InfoOf(c)
		why := new(conn.FallbackError)
		if err != nil && s.rails && ctx.Err() == nil && time.Since(began) < s.stall {
			continue
		}
		if !errors.As(info.Fallback, &why) || why.Reason != conn.ReasonPlainPeer || time.Since(began) > s.stall {
			return c, info, err
		}
		_ = c.Close() // Nothing was written.
	}
}

// introduce tells the listener the seed, and waits until it has been heard.
func (o options) introduce(c net.Conn, seed uint64) error {
	err := c.SetDeadline(time.Now().Add(o.stall))
	if err == nil {
		err = binary.Write(c, binary.BigEndian, seed)
	}
	if err == nil {
		_, err = io.ReadFull(c, make([]byte, 1))
	}
	if err != nil {
		info, _ := conn.InfoOf(c)
		return fmt.Errorf("introducing conversation %d: %w (%+v)", seed, err, info)
	}
	return nil
}

func (s *deviceSoak) converse(ctx context.Context, seed uint64) error {
	c, info, err := s.dial(ctx)
	if err == nil {
		err = s.introduce(c, seed)
	}
	if err != nil {
		return err
	}
	s.conversations.Add(1)
	if info.RDMA {
		s.onRDMA.Add(1)
	}
	return s.talk(c, seed, true)
}

// limits are the same at both ends of a conversation or a visit.
func (s *deviceSoak) limits(seed uint64) soak.Limits {
	r := rand.New(rand.NewPCG(seed, 1<<32))
	limits := soak.Limits{
		Bytes: []int{4 << 10, 128 << 10, 128 << 10, 1 << 20, 4 << 20}[r.IntN(5)],
		Pause: min([]time.Duration{time.Millisecond, 100 * time.Millisecond, 5 * time.Second}[r.IntN(3)], s.duration/20),
		Stall: s.stall,
	}
	if s.rails {
		limits.Bulk = []int{0, 16}[r.IntN(2)]
	}
	return limits
}

func (s *deviceSoak) talk(c net.Conn, seed uint64, dialler bool) error {
	n, err := soak.Talk(c, seed, dialler, s.limits(seed))
	s.bytes.Add(n)
	return err
}

func (s *deviceSoak) serve(l net.Listener) {
	for {
		c, err := l.Accept()
		if errors.Is(err, net.ErrClosed) || !s.check(err) {
			return
		}
		go s.answer(c)
	}
}

func (s *deviceSoak) answer(c net.Conn) {
	defer c.Close()
	var seed uint64
	if binary.Read(c, binary.BigEndian, &seed) != nil {
		return // The dialler either tries again or reports the failure itself.
	}
	if seed == lifelineSeed {
		s.answerLifeline(c)
		return
	}
	s.served.Add(1)
	defer s.served.Done()
	_, err := c.Write([]byte{1})
	switch {
	case !s.check(err):
	case seed == farewellSeed:
		s.check(s.answerFarewell(c))
	default:
		s.check(s.talk(c, seed, false))
	}
}

// sleep and await report false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool { return await(ctx, time.After(d)) }

func await[T any](ctx context.Context, event <-chan T) bool {
	select {
	case <-event:
		return true
	case <-ctx.Done():
		return false
	}
}
