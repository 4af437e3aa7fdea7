package engine

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// An incoming message has begun to arrive, and has not been received. Its bytes
// are in the inbox. Only the newest can be incomplete.
type incoming struct {
	header, size int
	arrived      int  // of both
	offered      bool // its body waits for an answer
	placed       bool // its body is outside the window, having a buffer already
	aborted      bool
}

func (m *incoming) complete() bool { return m.arrived == m.header+m.size }

// receiver is the receiving side of messages.
type receiver struct {
	incoming fifo.Queue[incoming]
	begun    uint64

	charged, freed, told uint64 // of the message window

	// Of the oldest message.
	header []byte
	opened bool        // the header has left the inbox
	taken  int         // and this much of the body
	held   buffer.Part // where the body goes, since a Receive gave up on it
	grant  *buffer.Key
}

// unfinished returns the message that is arriving, or nil.
func (r *receiver) unfinished() *incoming {
	if r.incoming.Len() == 0 || r.incoming.Back().complete() || r.incoming.Back().aborted {
		return nil
	}
	return r.incoming.Back()
}

func (r *receiver) charge(n int) error {
	if r.charged += uint64(n); r.charged > r.told+messageWindow {
		return fmt.Errorf("%d bytes of messages with room for %d", r.charged-r.told, messageWindow)
	}
	return nil
}

// free records that n bytes have left the window. Telling the peer of each quarter
// leaves it room for the longest item.
func (e *Engine) free(n int) {
	r := &e.m.receiver
	if r.freed += uint64(n); r.freed-r.told >= messageWindow/4 {
		r.told = r.freed
		e.tell(wire.Item{Tag: wire.Room, Args: [wire.MaxArgs]uint64{r.told}}, nil)
	}
}

func (e *Engine) messageBegan(header int, size uint64, bytes int) error {
	r := &e.m.receiver
	switch {
	case r.unfinished() != nil:
		return errors.New("a message in the middle of another")
	case size > uint64(e.m.MaxMessage):
		return fmt.Errorf("a message of %d bytes, over the limit of %d", size, e.m.MaxMessage)
	}
	if err := r.charge(messageCost + bytes); err != nil {
		return err
	}
	r.incoming.Push(incoming{header: header, size: int(size)})
	return nil
}

func (e *Engine) beginArrived(it *wire.Item, header []byte) error {
	if err := e.messageBegan(len(header), it.Args[0], len(header)); err != nil {
		return err
	}
	e.m.begun++
	e.m.incoming.Back().offered = it.Mode == 1 && it.Args[0] > 0
	e.flow(header)
	return nil
}

func (e *Engine) bodyBegan(n int) error {
	m := e.m.unfinished()
	switch {
	case m == nil || m.offered || n > m.header+m.size-m.arrived:
		return fmt.Errorf("%d bytes of a body that was not due", n)
	case m.placed:
		return nil
	}
	return e.m.charge(n)
}

func (e *Engine) abortArrived() error {
	m := e.m.unfinished()
	if m == nil {
		return errors.New("the withdrawal of no message")
	}
	m.aborted, m.offered = true, false
	e.in.dst = nil // If it was anybody's, it was this message's.
	return nil
}

// flow takes in bytes of the newest message.
func (e *Engine) flow(p []byte) {
	m := e.m.incoming.Back()
	e.stats.Copied += int64(max(m.arrived+len(p)-max(m.arrived, m.header), 0))
	m.arrived += len(p)
	n := e.in.hand(p)
	if e.m.taken += n; !m.placed {
		e.free(n)
	}
	if !e.closed {
		e.in.spill(p[n:])
	}
}

// dropFront lets go of the buffer of the oldest message.
func (r *receiver) dropFront() {
	if r.grant != nil {
		r.grant.Done()
	}
	r.held.Release()
	r.opened, r.taken, r.held, r.grant = false, 0, buffer.Part{}, nil
}
