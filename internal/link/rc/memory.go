package rc

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

// A Mapper makes the mappings of a [buffer.Pool], such that a link on Host can
// register them within its budget.
type Mapper struct{ Host *rdma.Host }

// Map implements [buffer.Mapper].
func (m Mapper) Map(n int) (buffer.Mapping, error) {
	memory, err := m.Host.Map(n)
	if err != nil {
		return nil, err
	}
	return memory, nil
}

// Adopt implements [buffer.Mapper].
func (m Mapper) Adopt(bytes []byte, readOnly bool) buffer.Mapping {
	return m.Host.Adopt(bytes, readOnly)
}

// pin registers part's mapping with the device. It returns nil where that cannot be done.
func (l *Link) pin(part buffer.Part) *rdma.Pin {
	memory, ok := part.Mapping().(*rdma.Memory)
	if !ok {
		return nil
	}
	registered, err := l.qp.Pin(memory)
	if err != nil {
		l.keyRefused(err)
	}
	return registered
}

func (l *Link) keyRefused(err error) { l.degraded(card.Keys, err) }

// Keys implements [link.RemoteMemory].
func (l *Link) Keys() *buffer.Keys { return &l.loans.keys }

// CanPin implements [link.RemoteMemory]. The registration lasts a second or two.
// Holding it would keep a removed device open for as long as the peer takes to answer.
func (l *Link) CanPin(part buffer.Part) bool {
	registered := l.pin(part)
	if registered != nil {
		registered.Release()
	}
	return registered != nil
}

// CanOpen implements [link.RemoteMemory].
func (l *Link) CanOpen() bool { return l.state == running && l.sends.mayBind() }

// OpenForMessage implements [link.RemoteMemory].
func (l *Link) OpenForMessage(part buffer.Part, size int) *buffer.Key {
	key, fresh := l.loans.keys.ForMessage(part)
	if key == nil {
		return nil
	}
	l.loans.keysKept, l.loans.used = true, true
	if fresh {
		clear(part.Bytes[:size]) // A peer that only claims to write must not pass off what was there.
		l.bind(key.Target.(*rdma.Target), key)
	}
	return key
}

// OpenForWindow implements [link.RemoteMemory].
func (l *Link) OpenForWindow(part buffer.Part, read, write bool) *buffer.Key {
	key := l.loans.keys.ForWindow(part, read, write)
	if key != nil {
		l.bind(key.Target.(*rdma.Target), key)
	}
	return key
}

// openTarget is the link's [buffer.Opener].
func (l *Link) openTarget(m buffer.Mapping, bytes []byte, read, write bool) (buffer.Target, error) {
	return asTarget(l.qp.Grant(m.(*rdma.Memory), bytes, read, write))
}

// openRelaxed is its Opener for messages.
func (l *Link) openRelaxed(m buffer.Mapping, bytes []byte, _, _ bool) (buffer.Target, error) {
	return asTarget(hooks.GrantRelaxed(l.qp, m.(*rdma.Memory), bytes))
}

func asTarget(target *rdma.Target, err error) (buffer.Target, error) {
	if err != nil {
		return nil, err
	}
	return target, nil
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
