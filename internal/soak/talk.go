// Package soak holds random conversations over connections, and checks every
// byte. A seed decides all that both ends do, so they need tell each other nothing
// else. The soak command holds them on real devices, and the failover tests on
// simulated ones. A [Visit] does the same for message connections and batches.
package soak

import (
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// Limits bound a conversation. Both ends must have the same.
type Limits struct {
	Bytes int           // Bytes is roughly the most that goes each way.
	Pause time.Duration // Pause bounds the pauses and the short deadlines.
	Stall time.Duration // Stall is how long a lack of progress may last before it is a failure.

	// Bulk adds this many batches to each mover of a visit, of a kind that can be striped.
	Bulk int
}

// An ending is how a conversation stops.
type ending int

const (
	halfClose   ending = iota // Both ends write everything, call CloseWrite, and read to the end.
	closeAtOnce               // The leaver reads everything, and closes right after its last write.
	walkAway                  // The leaver closes after its last write, with some bytes unread.
	endings
)

// A plan is what both ends know. Index 0 is the dialler's.
type plan struct {
	turns  [][2]int // Each turn has the sizes of a request and its reply.
	duplex [2]int   // Then both ends write this much at once.
	ending ending
	leaver int // This end closes first, unless the ending is halfClose.
}

func newPlan(seed uint64, bytes int) plan {
	r := rand.New(rand.NewPCG(seed, 0))
	p := plan{ending: ending(r.IntN(int(endings))), leaver: r.IntN(2)}
	for range r.IntN(12) {
		p.turns = append(p.turns, [2]int{Size(r, bytes/4), Size(r, bytes/4)})
	}
	for i := range p.duplex {
		p.duplex[i] = [...]int{0, Size(r, bytes), r.IntN(bytes), r.IntN(bytes)}[r.IntN(4)]
	}
	return p
}

// Size returns a number from 1 to most, each order of magnitude as likely as any.
func Size[T ~int | ~int64](r *rand.Rand, most T) T {
	return T(math.Pow(float64(most)+1, r.Float64()))
}

// Talk plays one end of the conversation that seed decides, and closes c. It
// returns the bytes that it read and checked.
func Talk(c net.Conn, seed uint64, dialler bool, limits Limits) (int64, error) {
	own := 1
	if dialler {
		own = 0
	}
	half := func(writer int, stream uint64) half {
		return half{c, limits, rand.New(rand.NewPCG(seed, stream)), testbed.NewStream(int(seed)*2 + writer), nil}
	}
	t := talk{plan: newPlan(seed, limits.Bytes), own: own, out: half(own, uint64(1+own)), in: half(1-own, uint64(3+own))}
	info, _ := conn.InfoOf(c)
	stats, _ := conn.StatsOf(c)
	t.framed = info.RDMA || stats.Failovers > 0

	err := t.run(c)
	closeErr := Close(c)
	if err == nil && !errors.Is(closeErr, net.ErrClosed) && !t.peerLeft(closeErr) {
		err = closeErr
	}
	if err != nil {
		info, _ = conn.InfoOf(c)
		stats, _ = conn.StatsOf(c)
		err = fmt.Errorf("conversation %d, end %d, with %d bytes written and %d read: %w (%+v, %+v, %+v)",
			seed, own, t.out.stream.Offset, t.in.stream.Offset, err, t.plan, info, stats)
	}
	return t.in.stream.Offset, err
}

type talk struct {
	plan
	own     int
	in, out half
	framed  bool // It did not fall back, so an engine carries it and not a bare socket.
}

func (t *talk) run(c net.Conn) error {
	for _, turn := range t.turns {
		for writer, n := range turn {
			move := t.in.read
			if writer == t.own {
				move = t.out.write
			}
			if err := move(n); err != nil {
				return t.ignoreTCPLoss(err)
			}
		}
	}

	toRead, leaving := t.duplex[1-t.own], t.ending != halfClose && t.leaver == t.own
	if leaving && t.ending == walkAway {
		toRead = t.in.rand.IntN(toRead + 1)
	}
	written := make(chan error, 1)
	go func() {
		err := t.out.write(t.duplex[t.own])
		if err == nil && t.ending == halfClose {
			err = c.(interface{ CloseWrite() error }).CloseWrite()
		}
		if t.peerLeft(err) {
			err = nil
		}
		written <- err
	}()
	err := t.in.read(toRead)
	if err == nil && !leaving {
		err = t.in.readEnd()
	}
	err = t.ignoreTCPLoss(err)
	if err != nil {
		_ = c.Close() // The read's error says more.
		return errors.Join(err, <-written)
	}
	if !leaving || t.ending != walkAway {
		return <-written
	}

	// A reader must keep the peer from stalling, and is there for Close to wake.
	discarded := make(chan error, 1)
	go func() { discarded <- t.in.read(t.duplex[1-t.own] - toRead) }()
	err = errors.Join(<-written, Close(c))
	if woken := <-discarded; !errors.Is(woken, net.ErrClosed) {
		err = errors.Join(err, woken)
	}
	return err
}

// peerLeft reports whether err is the expected result of the peer's walkAway ending.
func (t *talk) peerLeft(err error) bool {
	return t.ending == walkAway && t.leaver != t.own && (errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET))
}

// ignoreTCPLoss drops a read's error that only plain TCP may give: there, a peer that
// closes with bytes unread loses what it has written.
func (t *talk) ignoreTCPLoss(err error) error {
	if !t.framed && (t.peerLeft(err) || errors.Is(err, io.EOF) && t.peerLeft(syscall.EPIPE)) {
		return nil
	}
	return err
}

// Close closes c, and allows that to give up waiting. The peer checks that all arrives.
func Close(c net.Conn) error {
	if err := c.Close(); !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return nil
}
