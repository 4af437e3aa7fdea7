package conn

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/size"
)

// Pin registers all of b's allocation now, once for each device that t may use, and keeps
// it so until the allocation is freed. Its transfers then share that registration, on every
// connection, and so do its windows on a device with memory windows. Elsewhere, as on siw, and
// for a slice on rxe, a window takes a registration besides. b stays the caller's.
//
// The default budget does not bind Pin, and Pin leaves connections what they need. The
// locked-memory limit and [Config.MaxPinned] do bind it: beyond those the error wraps an
// [*rdma.MemoryError], which says what to raise, and nothing more is pinned than before.
//
// Pinning faults in every page, and takes time; other calls do not wait for it. If ctx
// ends first, Pin returns its error and the registration is undone. With [TCPOnly] or no
// device Pin succeeds. A device that comes later, or comes back, registers what each use
// needs, under the same limits as Pin. Go's own memory cannot be pinned.
func (t *Transport) Pin(ctx context.Context, b Buffer) error {
	switch {
	case t.isZero():
		return errZeroTransport
	case ctx == nil:
		return errNilContext
	case !b.live():
		return ErrReleased
	}
	part := b.part.Retain()
	n := len(part.Allocation())
	if err := t.pin(ctx, part); err != nil {
		return fmt.Errorf("verbline: pin %s: %w", size.Format(int64(n)), err)
	}
	return nil
}

// pin takes over part. A registration cannot be interrupted, so a goroutine makes it.
func (t *Transport) pin(ctx context.Context, part buffer.Part) error {
	if err := ctx.Err(); err != nil || t.cfg.Mode == TCPOnly || len(part.Allocation()) == 0 {
		part.Release()
		return err
	}
	if err := t.beginCall("tcp"); err != nil {
		part.Release()
		return err
	}
	done := make(chan error, 1)
	var decided atomic.Bool // Whichever is first, the registration or the end of ctx, sets it.
	commit := func() bool { return ctx.Err() == nil && decided.CompareAndSwap(false, true) }
	go func() {
		defer t.busy.Done()
		err := rc.Mapper{Host: t.side.Host}.Keep(ctx, part, t.cfg.Device, commit)
		if err == nil {
			part.MarkPinned()
		}
		part.Release()
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		if decided.CompareAndSwap(false, true) {
			return ctx.Err()
		}
		return nil // The memory is pinned, and only the registrations that this replaces are left to drop.
	}
}
