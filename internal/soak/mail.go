package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// A letter is one message that both ends of a visit expect.
type letter struct {
	seed         int // It decides the bytes of the header and the body.
	header, size int
	inBuffer     bool // It is sent with SendBuffer.
	discarded    bool
}

// newLetters returns what one end sends. They come in runs of one kind, since only a run
// of large buffers queues its offers.
func newLetters(seed uint64, sender int, limits Limits) (letters []letter) {
	r := rand.New(rand.NewPCG(seed, uint64(1<<16+sender)))
	for range r.IntN(5) {
		inBuffer := r.IntN(2) == 0
		for range 1 + r.IntN(8) {
			size := Size(r, limits.Bytes/4) - 1
			if inBuffer {
				size = r.IntN(limits.Bytes / 4)
			}
			letters = append(letters, letter{int(r.Int32()), Size(r, conn.MaxHeader+1) - 1, size, inBuffer, r.IntN(5) == 0})
		}
	}
	return letters
}

// A courier sends or receives letters, with random calls, pauses and time-outs.
type courier struct {
	transport *conn.Transport
	conn      *conn.MessageConn
	limits    Limits
	rand      *rand.Rand
}

// mailJobs returns the jobs that send one end's letters and receive the other's. End 0 is the visitor.
func mailJobs(t *conn.Transport, c *conn.MessageConn, seed uint64, own int, limits Limits) []job {
	deliver := func(sender int, move func(courier, context.Context, letter) error) job {
		m := courier{t, c, limits, rand.New(rand.NewPCG(seed, uint64(1<<17+2*own+sender)))}
		return func(ctx context.Context) error {
			for i, l := range newLetters(seed, sender, limits) {
				if err := move(m, ctx, l); err != nil {
					return fmt.Errorf("message %d of end %d, %+v: %w", i, sender, l, err)
				}
			}
			return nil
		}
	}
	return []job{deliver(own, courier.send), deliver(1-own, courier.receive)}
}

// persist repeats a call until it is not cut short by a time-out of its own.
func (m courier) persist(ctx context.Context, mayHurry bool, call job) error {
	if m.rand.IntN(16) == 0 {
		time.Sleep(Size(m.rand, m.limits.Pause))
	}
	for {
		wait, hurried := m.limits.Stall, mayHurry && m.rand.IntN(4) == 0
		if hurried {
			wait = Size(m.rand, m.limits.Pause)
		}
		bounded, cancel := context.WithTimeout(ctx, wait)
		err := call(bounded)
		cancel()
		if !hurried || !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}
}

// send never gives up on a letter that is to be discarded. Discard might drop the
// withdrawn one, and the ends would then disagree on what comes next.
func (m courier) send(ctx context.Context, l letter) error {
	header, body := testbed.Bytes(l.seed+1, l.header), testbed.Bytes(l.seed, l.size)
	if !l.inBuffer {
		cut := m.rand.IntN(l.size + 1)
		return m.persist(ctx, !l.discarded, func(ctx context.Context) error {
			return m.conn.SendWithHeader(ctx, header, body[:cut], body[cut:])
		})
	}
	b, err := m.transport.Alloc(l.size)
	if err != nil {
		return err
	}
	copy(b.Bytes(), body)
	err = m.persist(ctx, !l.discarded, func(ctx context.Context) error { return m.conn.SendBuffer(ctx, header, b) })
	if err != nil {
		return errors.Join(err, b.Release())
	}
	return nil
}

func (m courier) receive(ctx context.Context, l letter) error {
	if l.discarded {
		return m.persist(ctx, true, m.conn.Discard)
	}
	return m.persist(ctx, true, func(ctx context.Context) error {
		if m.rand.IntN(3) == 0 {
			body := make([]byte, l.size)
			header, n, err := m.conn.ReceiveWithHeader(ctx, nil, body)
			if err != nil {
				return err
			}
			return l.check(header, body[:n])
		}
		return m.receiveInPlace(ctx, l)
	})
}

func (m courier) receiveInPlace(ctx context.Context, l letter) error {
	place, err := m.transport.Alloc(l.size)
	if err != nil {
		return err
	}
	var header []byte
	body, err := m.conn.ReceiveBuffer(ctx, func(arrived []byte, _ int) conn.Buffer {
		header = bytes.Clone(arrived)
		return place.Slice(0, l.size)
	})
	if err == nil {
		err = errors.Join(l.check(header, body.Bytes()), body.Release())
	}
	return errors.Join(err, place.Release())
}

func (l letter) check(header, body []byte) error {
	if len(header) != l.header || len(body) != l.size {
		return fmt.Errorf("wrong data: a header of %d bytes and a body of %d", len(header), len(body))
	}
	return errors.Join(sameBytes("a header", header, testbed.Bytes(l.seed+1, l.header)), sameBytes("a body", body, testbed.Bytes(l.seed, l.size)))
}
