package rc

import (
	"errors"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

// pin registers part's mapping with the device. The error may be [card.ErrNotYet].
func (l *Link) pin(part buffer.Part) (*rdma.Pin, error) {
	registered, err := l.registrar.pin(part)
	if err != nil {
		l.refused(card.Keys, err)
	}
	return registered, err
}

func (l *Link) refused(feature card.Feature, err error) {
	if !errors.Is(err, card.ErrNotYet) {
		l.degraded(feature, err)
	}
}

// Keys implements [link.RemoteMemory].
func (l *Link) Keys() *buffer.Keys { return &l.registrar.keys }

// Register implements [link.RemoteMemory]. The registration lasts a while by itself.
// Holding it would keep a removed device open for as long as the peer takes to answer.
func (l *Link) Register(part buffer.Part) error {
	if part.Mapping() == nil {
		return card.ErrGoMemory // It is the library's own, and too short to be missed.
	}
	registered, err := l.pin(part)
	if err == nil {
		registered.Release()
	}
	return err
}

// CanOpen implements [link.RemoteMemory].
func (l *Link) CanOpen() bool { return l.state == running && l.sends.mayBind() }

// OpenForMessage implements [link.RemoteMemory].
func (l *Link) OpenForMessage(part buffer.Part, size int) (*buffer.Key, error) {
	if part.Mapping() == nil {
		return nil, card.ErrGoMemory // As in Register, this is no degradation.
	}
	key, fresh, err := l.registrar.keys.ForMessage(part)
	if err != nil {
		l.refused(card.Keys, err)
		return nil, err
	}
	l.registrar.keptKeys, l.loans.used = true, true
	if fresh {
		clear(part.Bytes[:size]) // A peer that only claims to write must not pass off what was there.
		l.bind(key.Target.(*rdma.Target), key)
	}
	return key, nil
}

// KeyBits implements [link.RemoteMemory].
func (l *Link) KeyBits(part buffer.Part) int {
	memory, ok := part.Mapping().(*rdma.Memory)
	if !ok {
		return 0
	}
	return hooks.KeyBits(l.qp, memory, len(part.Bytes))
}

// OpenForWindow implements [link.RemoteMemory].
func (l *Link) OpenForWindow(part buffer.Part, g card.Grant) (*buffer.Key, error) {
	key, err := l.registrar.keys.ForWindow(part, g)
	switch {
	case err == nil:
		l.bind(key.Target.(*rdma.Target), key)
	case !g.Again:
		l.refused(card.WindowKeys, err)
	}
	return key, err
}

// bind opens t to the peer. If key is not nil, it stays in use until that is done.
func (l *Link) bind(t *rdma.Target, key *buffer.Key) {
	if !t.NeedsBind() {
		return
	}
	// The bind must follow what has been queued, and takes an entry of its own.
	l.post()
	if l.state != running {
		return
	}
	if key != nil {
		key.Use()
		l.sends.needsCompletion = true
	}
	if err := l.qp.Bind(l.sends.track(request{key: key}), t); err != nil {
		l.fail(err)
	}
}
