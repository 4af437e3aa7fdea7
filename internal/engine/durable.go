package engine

import (
	"context"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
)

// useDurable is called before anyone has polled, since such a link is a connection's first.
func (e *Engine) useDurable(l link.Durable) {
	e.durable, e.cfg.Spin = true, e.cfg.Spin.Beside(l)
	if e.Messages != nil {
		e.Messages.conn.Parser.Volatile = true
	}
}

// Durable reports whether the connection has had a [link.Durable].
func (e *Engine) Durable() bool {
	e.mu.Lock()
	defer e.unlock()
	return e.durable
}

// atRisk returns how many of the stream's bytes only this process is known to hold.
func (e *Engine) atRisk() uint64 {
	if out := &e.stream.Out; e.durable {
		return out.Written() - out.Sent()
	}
	return e.stream.Out.Unacked()
}

// awaitDurable waits until a durable link has all that was written, so that a Send that has
// returned outlives its process. That takes only the peer's library, and not its Receive.
// The message is on its way in any case, so whatever ends the wait is no error of this call.
func (e *Engine) awaitDurable(ctx context.Context) {
	e.due.Mark(due.Transmit)
	e.dispatch()
	for out, mark := &e.stream.Out, e.stream.Out.Written(); out.Sent() < mark && e.stream.End.Writable() && ctx.Err() == nil; {
		e.waitContext(ctx, &e.callers.writer)
	}
}
