package engine

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
)

// Bytes is the application's side of a connection that carries a stream of bytes. Its
// methods are those of a [net.Conn], but their errors are bare causes.
type Bytes struct {
	e *Engine

	writing sync.Mutex // It keeps a Write that waits from being overtaken, and is taken before e.mu.
	writeBy deadline

	reader *stream.Reader
	readBy deadline
}

func newBytes(e *Engine) *Bytes {
	b := &Bytes{e: e, reader: stream.NewReader(e.stream)}
	b.readBy.waiter, b.writeBy.waiter = &e.callers.reader, &e.callers.writer
	return b
}

// SetReadDeadline is that of a [net.Conn].
func (b *Bytes) SetReadDeadline(t time.Time) error { return b.setDeadline(&b.readBy, t) }

// SetWriteDeadline is that of a [net.Conn].
func (b *Bytes) SetWriteDeadline(t time.Time) error { return b.setDeadline(&b.writeBy, t) }

func (b *Bytes) setDeadline(d *deadline, t time.Time) error {
	b.e.mu.Lock()
	defer b.e.unlock()
	if b.e.stream.End.Closed() {
		return net.ErrClosed
	}
	d.set(b.e, t)
	return nil
}

func (b *Bytes) clearDeadlines() {
	b.readBy.clear()
	b.writeBy.clear()
}

// Read is that of a [net.Conn].
func (b *Bytes) Read(p []byte) (int, error) {
	e := b.e
	if !e.mu.TryLock() {
		e.mu.Contend()
	}
	n, err := b.read(p)
	e.unlock()
	return n, err
}

func (b *Bytes) read(p []byte) (n int, err error) {
	e, r := b.e, b.reader
	if r.Reading() {
		b.awaitTurnToRead()
	}
	if len(p) == 0 && !e.stream.End.Closed() {
		return 0, nil // So it is on TCP, whatever the deadline.
	}
	if err := b.readError(); err != nil {
		return 0, err
	}
	r.Begin(p)
	// If stored bytes have filled part of p, the link may have more that can go with them.
	if room := r.Room(); room > 0 && room < len(p) && e.polled != nil && e.polled.Backlog() {
		e.polled.Process(true)
	}
	for r.Room() == len(p) {
		err = e.stream.EndOfInput()
		if err != nil {
			break
		}
		e.wait(&e.callers.reader)
		if r.Room() == len(p) && b.readError() != nil {
			err = b.readError()
			break
		}
	}
	n = len(p) - r.Room()
	r.End()
	e.callers.wakeNextReader()
	return n, err
}

// awaitTurnToRead waits for the Read that is under way. Whatever ends that one, such
// as a deadline, then ends this one too.
func (b *Bytes) awaitTurnToRead() {
	c := &b.e.callers
	w := c.join(&c.queuedReaders)
	for b.reader.Reading() {
		b.e.wait(w)
	}
	c.leave(w)
	c.wakeNextReader() // This Read may return without ever beginning.
}

func (b *Bytes) readError() error {
	switch {
	case b.e.stream.End.Closed():
		return net.ErrClosed
	case b.readBy.passed:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// Write is that of a [net.Conn]. The bytes that it counts will be delivered.
func (b *Bytes) Write(p []byte) (int, error) {
	e := b.e
	// This needs no turn, since the link declines while another Write is part-way.
	if len(p) <= link.MaxAtOnce && e.mu.TryLock() {
		sent := e.running != nil && !b.writeBy.passed && e.stream.End.Writable() && e.running.SendAtOnce(p)
		if sent {
			e.unlock()
			return len(p), nil
		}
		e.mu.Unlock() // Nothing has become due.
	}
	return b.WriteBuffers([][]byte{p})
}

// WriteBuffers is one Write of all the buffers.
func (b *Bytes) WriteBuffers(buffers [][]byte) (int, error) {
	b.writing.Lock()
	b.e.mu.Lock()
	n, err := b.write(buffers)
	b.e.unlock()
	b.writing.Unlock()
	return n, err
}

func (b *Bytes) write(buffers [][]byte) (n int, err error) {
	e, out := b.e, &b.e.stream.Out
	total := 0
	for _, p := range buffers {
		total += len(p)
	}
	if err := b.writeError(); err != nil {
		return b.refuseWrite(total, err)
	}

	for _, p := range buffers {
		for len(p) > 0 && err == nil {
			taken := out.Write(p, total > e.cfg.EagerLimit)
			n, p = n+taken, p[taken:]
			if len(p) == 0 {
				break
			}
			out.Coming = total - n
			if taken == 0 {
				e.wait(&e.callers.writer)
			} else if out.Coming > stream.ShortEnd {
				e.transmitAndYield()
			}
			err = b.writeError()
		}
	}
	out.Coming = 0
	e.transmitAndPoll()
	return n, err
}

// refuseWrite fails a write of n bytes with err, unless it is the one that TCP would
// take after the peer has closed.
func (b *Bytes) refuseWrite(n int, err error) (int, error) {
	discarded := !b.writeBy.passed && b.e.stream.DiscardWrite(n)
	if discarded {
		return n, nil
	}
	return 0, err
}

// writeError checks the deadline first. Close clears that, so it does not hide net.ErrClosed.
func (b *Bytes) writeError() error {
	if b.writeBy.passed {
		return os.ErrDeadlineExceeded
	}
	return b.e.stream.End.WriteError()
}
