package rma

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// These say why a call is refused, or has failed. Package conn describes each.
var (
	ErrOutOfBounds    = errors.New("out of the window's bounds")
	ErrMisaligned     = errors.New("not aligned to 8 bytes")
	ErrNoRights       = errors.New("the window's rights do not allow this")
	ErrRevoked        = errors.New("the window has been revoked")
	ErrForeignHandle  = errors.New("the handle is not from this connection's peer")
	ErrUnknownOutcome = errors.New("the outcome is unknown")
	ErrTooManyWindows = errors.New("a connection can expose at most 4,096 windows at once")
)

// Unknown returns the error for a write that was under way when cause came.
func Unknown(cause error) error { return fmt.Errorf("%w: %w", ErrUnknownOutcome, cause) }

const (
	// maxWindows bounds what a peer can make this side remember.
	maxWindows = 4096

	wordSize = 8
)

// An ItemWriter sends items to the peer, in the connection's stream.
type ItemWriter interface {
	// CanSend reports whether items can still be sent. If not, Send drops them.
	CanSend() bool
	Send(it wire.Item, payload []byte)

	// Closed reports whether this side's application has closed the connection.
	Closed() bool
}

// A Device reaches the peer's memory without the peer's library. It is the part of
// link.RemoteMemory that operations use, and is described there.
type Device interface {
	Keys() *buffer.Keys
	CanOpen() bool
	KeyBits(part buffer.Part) int
	OpenForWindow(part buffer.Part, g card.Grant) (*buffer.Key, error)
	Lease(part buffer.Part, size int, read bool) (lease buffer.Lease, ready bool)
	Room(leased bool) (runs, bytes int, ok bool)
	Start(c *buffer.Chain) int
	NeedsFence() bool
}

// A Conn is both sides of one connection's remote memory access.
type Conn struct {
	Target    Target
	Initiator Initiator
	shared
}

// shared is what the two sides have in common.
type shared struct {
	// Features are those that both ends have set. Set them before anything arrives.
	Features wire.Features

	// Copied counts the bytes of operations that this side's processor has moved.
	Copied int64

	items  ItemWriter
	due    *due.Set
	device Device // It is nil unless the active link has one.
	epoch  uint16
}

// keys returns the keys that the peer holds on the active link, or nil.
func (c *shared) keys() *buffer.Keys {
	if c.device == nil {
		return nil
	}
	return c.device.Keys()
}

// New returns a Conn with no windows. This side's are numbered upwards from base,
// which should be random, so that one connection's handles mean nothing on another.
func New(items ItemWriter, work *due.Set, base uint64) *Conn {
	c := &Conn{shared: shared{items: items, due: work}}
	c.Target = Target{conn: &c.shared, lastID: base}
	c.Initiator.conn, c.Initiator.windows.items = &c.shared, items
	return c
}

// LinkAttached names the device of a new link.
func (c *Conn) LinkAttached(device Device, epoch uint16) {
	c.device, c.epoch = device, epoch
	c.Target.rekey()
}

// LinkStopped records that the device can start nothing more.
func (c *Conn) LinkStopped() { c.device = nil }

// LinkEnded records that the device will finish nothing more either.
func (c *Conn) LinkEnded(cause error) {
	c.Target.dropKeys()
	c.Initiator.deviceLost(cause)
}

// Advance starts whatever can be started now. It is called before the link transmits.
func (c *Conn) Advance() {
	if c.Target.unkeyed.Front() != nil {
		c.Target.sendKeys()
	}
	if len(c.Target.returned) > 0 {
		c.Target.closeReturned()
	}
	if in := &c.Initiator; in.waiting.Front() != nil || in.schedule.next() != nil {
		in.advance()
	}
}

// ItemArrived takes in an item of the peer's. An error means that the peer broke the rules.
func (c *Conn) ItemArrived(it *wire.Item, payload []byte) error {
	switch it.Tag {
	case wire.Open:
		return c.Initiator.windows.openArrived(it)
	case wire.Key:
		return c.Initiator.windows.keyArrived(it)
	case wire.KeySpan:
		if !c.Features.Has(wire.KeySpans) {
			return errors.New("a key to a span, without the feature")
		}
		return c.Initiator.windows.keyArrived(it)
	case wire.Revoke:
		c.Initiator.windows.revokeArrived(it.Args[0])
	case wire.Done:
		return c.Initiator.doneArrived(it, payload)
	case wire.Revoked:
		return c.Target.revokedArrived(it.Args[0])
	case wire.Do:
		return c.Target.serve(it, payload)
	}
	return nil
}

// checkAccess is what both sides require of an operation on a window.
func checkAccess(verb wire.Verb, offset, size, windowSize uint64, rights wire.Rights) error {
	need := wire.MayUpdate
	switch verb {
	case wire.Put:
		need = wire.MayWrite
	case wire.Get:
		need = wire.MayRead
	}
	switch {
	case rights&need == 0:
		return ErrNoRights
	case offset > windowSize || size > windowSize-offset:
		return fmt.Errorf("%w: %d bytes at offset %d, in a window of %d", ErrOutOfBounds, size, int64(offset), windowSize)
	case need == wire.MayUpdate && (offset|size)%wordSize != 0:
		return fmt.Errorf("%w: offset %d", ErrMisaligned, offset)
	}
	return nil
}

// sizes returns the sizes of the operand and the result of an operation on n bytes.
func sizes(verb wire.Verb, n int) (operand, result int) {
	switch verb {
	case wire.Put, wire.Accumulate:
		return n, 0
	case wire.Get:
		return 0, n
	case wire.GetAccumulate:
		return n, n
	case wire.Swap:
		return 2 * wordSize, wordSize
	}
	return 0, 0
}
