package stream

import (
	"bytes"
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
)

// An end is one of two streams that a test joins by hand, in place of a link.
type end struct {
	*Stream
	t      *testing.T
	reader *Reader
	peer   *end
}

func newPair(t *testing.T, byteWindow int) (a, b *end) {
	newEnd := func() *end {
		s := New(byteWindow, byteWindow, new(due.Set))
		t.Cleanup(func() { s.Fail(net.ErrClosed) }) // That returns its growth.
		return &end{Stream: s, t: t, reader: NewReader(s)}
	}
	a, b = newEnd(), newEnd()
	a.peer, b.peer = b, a
	return a, b
}

// write appends as much of p as there is room for, and returns the count.
func (e *end) write(p []byte, large bool) (n int) {
	for n < len(p) {
		k := e.Out.Write(p[n:], large)
		if k == 0 {
			break
		}
		n += k
	}
	return n
}

// take returns the next n bytes, which then count as sent.
func (e *end) take(n int) []byte {
	payload := make([]byte, n)
	if n > 0 {
		e.Out.Send(payload)
	}
	return payload
}

// send gives the peer a frame with the next n bytes and a report.
func (e *end) send(n int) {
	e.t.Helper()
	payload := e.take(n)
	flags, ack, limit := e.Report()
	require.NoError(e.t, e.peer.Arrived(n, flags, ack, limit))
	if n > 0 {
		e.peer.Deliver(payload, false)
	}
}

func (e *end) report() { e.send(0) }

func (e *end) sendFin() {
	e.t.Helper()
	flags, ok := e.End.TakeFin()
	require.True(e.t, ok, "no Fin is due")
	require.NoError(e.t, e.peer.FinArrived(e.Out.Written(), flags))
}

// read returns up to n of the bytes that are stored.
func (e *end) read(n int) []byte {
	p := make([]byte, n)
	e.reader.Begin(p)
	defer e.reader.End()
	return p[:n-e.reader.Room()]
}

func (e *end) takeDue() due.Work { return e.due.Take(^due.Work(0)) }

// wantDue checks all the work that has been marked since the last call, and clears it.
func (e *end) wantDue(want due.Work) {
	e.t.Helper()
	assert.Equal(e.t, want, e.takeDue())
}

const pinnedSize = 100

// A pinnedSource has a fixed number of pinned chunks.
type pinnedSource struct {
	free   int
	paused bool
}

func (l *pinnedSource) WantsPinned() bool { return !l.paused }

func (l *pinnedSource) TakePinned() Pinned {
	if l.free == 0 {
		return nil
	}
	l.free--
	return &pinned{l, make([]byte, pinnedSize)}
}

type pinned struct {
	from  *pinnedSource
	bytes []byte
}

func (l *pinned) Bytes() []byte { return l.bytes }

func (l *pinned) Release() {
	clear(l.bytes) // A later use of the memory then shows.
	l.from.free++
}

// newPart returns a buffer on the heap with a copy of p.
func newPart(t *testing.T, p []byte) buffer.Part {
	part, err := buffer.NewPool(nil).ForMessage(len(p), nil)
	require.NoError(t, err)
	copy(part.Bytes, p)
	return part
}

// retained reports whether anybody but the test holds part.
func retained(part buffer.Part) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return part.Wait(ctx) != nil
}

// pattern returns n bytes, none of them 0, with a period that divides no chunk.
func pattern(n int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(i + 1)
	}
	return bytes.Repeat(period, n/len(period)+1)[:n]
}
