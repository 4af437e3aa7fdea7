package conn

import (
	"context"
	"errors"
	"reflect"
)

// These name a caller's mistakes. A call that has no error to return gives a zero value
// if it only asks a question, and otherwise panics with one of them.
var (
	errNilContext  = errors.New("verbline: nil context")
	errNilChoose   = errors.New("verbline: nil choose function")
	errNilConn     = errors.New("verbline: nil net.Conn")
	errNilListener = errors.New("verbline: nil net.Listener")
	errNilReader   = errors.New("verbline: nil io.Reader")
	errNilWriter   = errors.New("verbline: nil io.Writer")
	errNilHandle   = errors.New("verbline: nil *Handle")

	errZeroTransport       = errors.New("verbline: nil or zero Transport: use NewTransport or Default")
	errZeroMessageConn     = errors.New("verbline: nil or zero MessageConn: use one that was dialled or accepted")
	errZeroMessageListener = errors.New("verbline: nil or zero MessageListener: use ListenMessages")
	errZeroWindow          = errors.New("verbline: nil or zero Window: use Expose")
)

func (t *Transport) isZero() bool       { return t == nil || t.side == nil }
func (c *MessageConn) isZero() bool     { return c == nil || c.s == nil }
func (l *MessageListener) isZero() bool { return l == nil || l.inner == nil }

// checkCall comes before a call on c has any effect.
func (c *MessageConn) checkCall(ctx context.Context) error {
	switch {
	case c.isZero():
		return errZeroMessageConn
	case ctx == nil:
		return errNilContext
	}
	return nil
}

// isNil reports whether an interface is nil, or holds a nil pointer.
func isNil[T any](i T) bool {
	v := reflect.ValueOf(i)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}
