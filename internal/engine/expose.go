package engine

import (
	"context"
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// maxWindows bounds what a peer can make this side remember.
const maxWindows = 4096

// An exposure is a window of this side's.
type exposure struct {
	id       uint64
	part     buffer.Part
	rights   wire.Rights
	grant    *buffer.Key // nil leaves every operation to the library
	unkeyed  bool          // it is waiting for the live link to grant it
	revoking bool
}

type exposer struct {
	exposed map[uint64]*exposure
	lastID  uint64
	unkeyed fifo.Queue[*exposure]
}

// Expose opens part to the peer, and retains it until the window is revoked. It
// returns the window's number once the peer's library knows of it.
func (e *Engine) Expose(ctx context.Context, part buffer.Part, rights wire.Rights) (uint64, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	x := &e.m.exposer
	if err := e.mayEmit(ctx); err != nil {
		return 0, err
	}
	if len(x.exposed) >= maxWindows {
		return 0, ErrTooManyWindows
	}
	if x.exposed == nil {
		x.exposed = map[uint64]*exposure{}
	}
	part.Claim(nil)
	x.lastID++
	w := &exposure{id: x.lastID, part: part.Retain(), rights: rights}
	x.exposed[w.id] = w
	e.needKey(w)
	e.tell(wire.Item{Tag: wire.Open, Mode: uint8(rights), Args: [wire.MaxArgs]uint64{w.id, uint64(len(part.Bytes))}}, nil)

	err := e.emitWhen(ctx, func() bool { return !w.unkeyed || e.liveLink() == nil })
	if end := e.win.Written(); err == nil {
		e.win.AskAck()
		err = e.emitWhen(ctx, func() bool { return e.win.Acked() >= end })
	}
	if err != nil {
		e.startRevoking(w)
		if g := w.grant; g != nil {
			w.grant = nil
			g.Done() // The key dies now, or with a bind that is still in the send queue.
		}
		w.close()
		return 0, err
	}
	return w.id, nil
}

func (e *Engine) needKey(w *exposure) {
	if w.rights&(wire.MayRead|wire.MayWrite) != 0 && len(w.part.Bytes) > 0 && e.liveLink() != nil {
		w.unkeyed = true
		e.m.unkeyed.Push(w)
	}
}

// keyWindows gives the peer's device the keys that it lacks.
func (e *Engine) keyWindows() {
	x := &e.m.exposer
	for x.unkeyed.Len() > 0 {
		w, l := *x.unkeyed.Front(), e.liveLink()
		if !w.revoking && (l == nil || !l.sends.mayBind() || e.shut) {
			return
		}
		x.unkeyed.Pop()
		if w.unkeyed = false; w.revoking {
			continue
		}
		if w.grant = l.keys.ForWindow(w.part, w.rights&wire.MayRead != 0, w.rights&wire.MayWrite != 0); w.grant == nil {
			continue
		}
		t := w.grant.Target
		if err := l.bind(t.(*rdma.Target), w.grant); err != nil {
			e.stopLink(err)
			return
		}
		e.tell(wire.Item{Tag: wire.Key, Aux: e.epoch, Args: [wire.MaxArgs]uint64{w.id, t.Addr(), uint64(t.Key())}}, nil)
	}
}

// unkeyWindows is called when a link has ended.
func (e *Engine) unkeyWindows() {
	for _, w := range e.m.exposed {
		w.dropGrant()
		w.unkeyed = false
	}
	e.m.unkeyed = fifo.Queue[*exposure]{}
}

// rekeyWindows is called when a link has been attached.
func (e *Engine) rekeyWindows() {
	for _, w := range e.m.exposed {
		e.needKey(w)
	}
}

func (w *exposure) dropGrant() {
	if w.grant != nil {
		w.grant.Revoke()
		w.grant.Done()
		w.grant = nil
	}
}

// Revoke waits for the peer to finish with a window. Whatever it returns, the peer
// can then no longer reach the memory; but if the peer had not answered, one of its
// requests may still break the link.
func (e *Engine) Revoke(ctx context.Context, id uint64) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	w := e.m.exposed[id]
	if w == nil {
		return nil
	}
	e.startRevoking(w)
	err := e.emitWhen(ctx, func() bool { return !w.part.Valid() })
	// It stays on the list until the peer answers, and so counts for both sides.
	w.close()
	if err != ctx.Err() { //nolint:errorlint // Never wrapped.
		return nil // The connection's end revokes all windows.
	}
	return err
}

func (e *Engine) startRevoking(w *exposure) {
	if !w.revoking {
		w.revoking = true
		e.tell(wire.Item{Tag: wire.Revoke, Args: [wire.MaxArgs]uint64{w.id}}, nil)
		e.pump()
	}
}

func (w *exposure) close() {
	w.dropGrant()
	w.part.Release()
	w.part, w.revoking = buffer.Part{}, true
}

func (e *Engine) revokedArrived(id uint64) error {
	w := e.m.exposed[id]
	if w == nil || !w.revoking {
		return fmt.Errorf("the return of window %d, which was not asked for", id)
	}
	w.close()
	delete(e.m.exposed, id)
	return nil
}

func (e *Engine) dropWindows() {
	for _, w := range e.m.exposed {
		w.close()
	}
}
