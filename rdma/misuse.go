package rdma

import (
	"context"
	"errors"
	"fmt"
	"reflect"
)

var errNilContext = errors.New("rdma: nil context")

// An object is of use only if this package has made it.
type object interface{ isZero() bool }

func (h *Host) isZero() bool      { return h == nil || h.load == nil }
func (q *QueuePair) isZero() bool { return q == nil || q.dev == nil }
func (l *Listener) isZero() bool  { return l == nil || l.host == nil }
func (r *Request) isZero() bool   { return r == nil || r.id == nil }
func (m *Memory) isZero() bool    { return m == nil || m.host == nil }
func (p *Pin) isZero() bool       { return p == nil || p.memory == nil }
func (b *Buffer) isZero() bool    { return b == nil || b.slab == nil }
func (t *Target) isZero() bool    { return t == nil || t.dev == nil }

// A notMadeError names its type only when asked, so that the checks stay cheap to inline.
type notMadeError[P any] struct{}

func zeroError[P any](P) error { return notMadeError[P]{} }

func (notMadeError[P]) Error() string {
	return fmt.Sprintf("rdma: nil or zero %s: use one that this package has returned", reflect.TypeFor[P]().Elem().Name())
}

// checkCall comes before a call that takes a context has any effect.
func checkCall[P object](ctx context.Context, p P) error {
	switch {
	case p.isZero():
		return zeroError(p)
	case ctx == nil:
		return errNilContext
	}
	return nil
}

// made returns p, or panics if it is nil or zero. It is for calls with no error to return.
func made[P object](p P) P {
	if p.isZero() {
		panic(zeroError(p))
	}
	return p
}

// notNil is made for the calls that a zero value can answer.
func notNil[T any](p *T) *T {
	if p == nil {
		panic(zeroError(p))
	}
	return p
}
