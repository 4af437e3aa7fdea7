package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/compat/status"
)

// A region is a part of the lasting window, with the calls that move its bytes.
type region struct {
	offset, size int
	inBuffer     bool // The calls are PutBuffer and GetBuffer, not Put and Get.
}

func (r region) in(memory conn.Buffer) []byte { return memory.Bytes()[r.offset:][:r.size] }

// The regions follow the numbers that atomics.go updates.
var regions = []region{{4*kib + 1, 100, false}, {8 * kib, 70*kib + 1, false}, {80 * kib, 100*kib + 1, true}}

const windowSize = 320 * kib

// A windowEnd is both the target and the initiator of one-sided operations. Its
// lasting window stays exposed through every failover and return.
type windowEnd struct {
	transport    *conn.Transport
	conn         *conn.MessageConn
	side         side
	memory       conn.Buffer // The peer reaches this through our lasting window.
	remote       conn.Handle // This names the peer's lasting window.
	repeatedPuts int
	batches      status.Batches
}

func newWindowEnd(ctx context.Context, transport *conn.Transport, c *conn.MessageConn, s side) (*windowEnd, error) {
	memory, err := transport.Alloc(windowSize)
	if err != nil {
		return nil, err
	}
	if err := pin(ctx, transport, memory); err != nil {
		return nil, err
	}
	e := &windowEnd{transport: transport, conn: c, side: s, memory: memory}
	_, e.remote, err = e.swapHandles(ctx, memory.Slice(0, windowSize), conn.MayGet|conn.MayPut|conn.MayUpdate)
	return e, err
}

// swapHandles exposes memory, and returns the handle of what the peer has exposed
// with the same size and rights.
func (e *windowEnd) swapHandles(ctx context.Context, memory conn.Buffer, rights conn.Rights) (*conn.Window, conn.Handle, error) {
	var remote conn.Handle
	size := len(memory.Bytes())
	window, err := e.conn.Expose(ctx, memory, rights)
	if err != nil {
		return nil, remote, err
	}
	encoded, err := window.Handle().MarshalBinary()
	if err != nil {
		return nil, remote, err
	}
	if err := e.conn.Send(ctx, encoded); err != nil {
		return nil, remote, err
	}
	received, err := e.conn.Receive(ctx)
	if err != nil {
		return nil, remote, err
	}
	if err := errors.Join(remote.UnmarshalBinary(received.Bytes()), received.Release()); err != nil {
		return nil, remote, err
	}
	if remote.Size() != size || remote.Rights() != rights {
		return nil, remote, fmt.Errorf("the handle has size %d and rights %d, want %d and %d", remote.Size(), remote.Rights(), size, rights)
	}
	return window, remote, nil
}

// meet waits until the peer has reached the same point.
func (e *windowEnd) meet(ctx context.Context, point string) error {
	if err := e.conn.Send(ctx, []byte(point)); err != nil {
		return err
	}
	return expectMessage(ctx, e.conn, []byte(point))
}

// exchange runs each step in time with the peer, so that no step meets another's writes.
func (e *windowEnd) exchange(ctx context.Context, round int) error {
	for _, step := range []struct {
		name string
		run  func(ctx context.Context, round int) error
	}{
		{"Put", e.putRegions},
		{"atomics", e.updateNumbers},
		{"the target's memory", e.checkAndRefill},
		{"Get", e.getRegions},
		{"pieces", e.exchangePieces},
		{"Revoke", e.exposeAndRevoke},
	} {
		err := step.run(ctx, round)
		if err == nil {
			err = e.meet(ctx, step.name)
		}
		if err != nil {
			return fmt.Errorf("windows: %s: %w", step.name, err)
		}
	}
	return nil
}

func (e *windowEnd) putRegions(ctx context.Context, round int) error {
	for _, r := range regions {
		if err := e.putSurely(ctx, r, e.side.payload(round, r.offset, r.size)); err != nil {
			return err
		}
	}
	return nil
}

// putSurely writes one of the peer's regions. The library does not make a Put again after
// a failover, so the application must. The tests check that only a failover causes that.
func (e *windowEnd) putSurely(ctx context.Context, r region, data []byte) error {
	err := e.put(ctx, r, data)
	for errors.Is(err, conn.ErrUnknownOutcome) {
		e.repeatedPuts++
		err = e.put(ctx, r, data)
	}
	return err
}

func (e *windowEnd) put(ctx context.Context, r region, data []byte) error {
	if !r.inBuffer {
		return errors.Join(e.conn.Put(ctx, e.remote, r.offset, data), e.conn.Flush(ctx))
	}
	source, err := e.transport.Alloc(r.size)
	if err != nil {
		return err
	}
	copy(source.Bytes(), data)
	return errors.Join(e.conn.PutBuffer(ctx, e.remote, r.offset, source), e.conn.Flush(ctx))
}

// checkAndRefill checks what the peer has written, and leaves other bytes for it to get.
func (e *windowEnd) checkAndRefill(_ context.Context, round int) error {
	for _, r := range regions {
		if err := expectBytes(r.in(e.memory), e.side.other().payload(round, r.offset, r.size)); err != nil {
			return err
		}
		copy(r.in(e.memory), e.side.payload(round, r.offset, r.size))
	}
	return checkNumbers(e.memory.Bytes(), round)
}

func (e *windowEnd) getRegions(ctx context.Context, round int) error {
	for _, r := range regions {
		if err := e.get(ctx, e.remote, r, e.side.other().payload(round, r.offset, r.size)); err != nil {
			return err
		}
	}
	return nil
}

func (e *windowEnd) get(ctx context.Context, remote conn.Handle, r region, want []byte) error {
	got, err := e.transport.Alloc(r.size)
	if err != nil {
		return err
	}
	if r.inBuffer {
		err = errors.Join(e.conn.GetBuffer(ctx, remote, r.offset, got.Slice(0, r.size)), e.conn.Flush(ctx))
	} else {
		err = e.conn.Get(ctx, remote, r.offset, got.Bytes())
	}
	if err != nil {
		return err
	}
	return errors.Join(expectBytes(got.Bytes(), want), got.Release())
}

// exposeAndRevoke takes a read-only window through its whole life.
func (e *windowEnd) exposeAndRevoke(ctx context.Context, round int) error {
	whole := region{size: 8 * kib}
	memory, err := e.transport.Alloc(whole.size)
	if err != nil {
		return err
	}
	copy(memory.Bytes(), e.side.payload(round, 0, whole.size))
	window, remote, err := e.swapHandles(ctx, memory, conn.MayGet)
	if err != nil {
		return err
	}
	oneByte := make([]byte, 1)
	return errors.Join(
		e.get(ctx, remote, whole, e.side.other().payload(round, 0, whole.size)),
		expectError("Put without the right", e.conn.Put(ctx, remote, 0, oneByte), conn.ErrNoRights),
		expectError("Get beyond the end", e.conn.Get(ctx, remote, whole.size, oneByte), conn.ErrOutOfBounds),
		e.meet(ctx, "read"),
		window.Revoke(ctx),
		e.meet(ctx, "revoked"),
		expectError("Get after Revoke", e.conn.Get(ctx, remote, 0, oneByte), conn.ErrRevoked))
}

// close has the listener close first, with both lasting windows still exposed.
func (e *windowEnd) close(ctx context.Context) error {
	var err error
	if e.side == dialler {
		err = expectEnd(ctx, e.conn)
	}
	return during("closing the windows", errors.Join(err, e.conn.Close()))
}
