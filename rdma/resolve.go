package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	// resolveTimeout is for the kernel; a context usually ends the wait sooner.
	resolveTimeout = 2 * time.Second

	// routeGrace is how long ResolveRoute may run on after its context has ended, before
	// it counts as stuck.
	routeGrace = 20 * time.Millisecond

	// maxRouting bounds the calls of ResolveRoute, and so the ids that a stuck ibacm holds.
	maxRouting = 8

	routeHint = "both hosts need an address on an RDMA interface, and a route between them; " + doctorHint
)

// Resolve finds the local device that leads to dst, and returns a queue pair on
// it. Post receives, then call [QueuePair.Connect].
func (h *Host) Resolve(ctx context.Context, dst netip.AddrPort, opts Options) (*QueuePair, error) {
	if err := checkCall(ctx, h); err != nil {
		return nil, err
	}
	id, err := h.resolve(ctx, dst, opts)
	if err != nil {
		return nil, err
	}
	return h.queuePairFor(id, opts)
}

// resolve tries the source that last led to dst, then the kernel's choice, and then the
// host's other RDMA addresses. A route may be open only to one source, or the kernel may
// prefer another interface on the same network.
func (h *Host) resolve(ctx context.Context, dst netip.AddrPort, opts Options) (*cmID, error) {
	book, to := h.survey.sources, destination{dst.Addr().Unmap(), opts.Selector}
	last := book.recall(to)
	if last.IsValid() {
		id, err := h.resolveFrom(ctx, last, dst, opts)
		if !errors.Is(err, ErrNoRoute) {
			return id, err
		}
		book.remember(to, netip.Addr{})
	}
	id, err := h.resolveFrom(ctx, netip.Addr{}, dst, opts)
	if !errors.Is(err, ErrNoRoute) {
		return id, err
	}
	driver, loadErr := h.load()
	if loadErr != nil {
		return nil, err
	}
	// A peer that is silent on an interface is not awaited from each of its addresses.
	tried := map[int]bool{}
	for _, src := range h.sources(ctx, opts.Selector) {
		if ctx.Err() != nil {
			break
		}
		if src.addr.Is4() != to.addr.Is4() || src.addr == last || tried[src.iface] || driver.Route(src.iface, src.addr, to.addr) == verbs.NoRoute {
			continue
		}
		id, otherErr := h.resolveFrom(ctx, src.addr, dst, opts)
		if otherErr == nil {
			book.remember(to, src.addr)
			return id, nil
		}
		if isLimit(otherErr) {
			return nil, otherErr
		}
		tried[src.iface] = errors.Is(otherErr, syscall.ETIMEDOUT)
	}
	return nil, err
}

// resolveFrom finds the way from src, and a local port that is free. rdma_cm picks the port
// without asking TCP, whose ports iWARP shares.
func (h *Host) resolveFrom(ctx context.Context, src netip.Addr, dst netip.AddrPort, opts Options) (*cmID, error) {
	id, err := h.resolveOnce(ctx, src, dst, opts)
	for try := 1; try < bindTries && errors.Is(err, syscall.EADDRINUSE); try++ {
		id, err = h.resolveOnce(ctx, src, dst, opts)
	}
	return id, err
}

func (h *Host) resolveOnce(ctx context.Context, src netip.Addr, dst netip.AddrPort, opts Options) (_ *cmID, err error) {
	id, err := h.newID()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil && id != nil {
			id.close()
		}
	}()
	op := "resolve " + dst.Addr().String()
	noRoute := func(err error) error {
		if isLimit(err) || errors.Is(err, syscall.EADDRINUSE) {
			return opError(op, "", err)
		}
		return &OpError{Op: op, Err: fmt.Errorf("%w: %w", ErrNoRoute, err), Hint: routeHint}
	}

	if err := id.setTrafficClass(opts.TrafficClass); err != nil {
		return nil, err
	}
	if err := id.raw.ResolveAddr(src, dst, resolveTimeout); err != nil {
		return nil, noRoute(err)
	}
	if _, err := id.await(ctx, op, nil, verbs.CMAddrResolved); err != nil {
		return nil, err
	}
	if device, port := id.raw.Device(); device == "" || !opts.Selector.matches(device, int(port)) {
		return nil, noRoute(fmt.Errorf("the route leads through %q, port %d", device, port))
	}
	abandoned, err := h.startRoute(ctx, id)
	if abandoned {
		id = nil
		return nil, contextError(ctx, op, "")
	}
	if err != nil {
		return nil, noRoute(err)
	}
	if _, err := id.await(ctx, op, nil, verbs.CMRouteResolved); err != nil {
		return nil, err
	}
	return id, nil
}

// startRoute calls ResolveRoute, in which librdmacm waits for the daemon ibacm, if that
// runs, with no limit. If ctx ends first, the call is abandoned and the id is closed, at
// once or when the call returns.
func (h *Host) startRoute(ctx context.Context, id *cmID) (abandoned bool, err error) {
	select {
	case h.survey.routing <- struct{}{}:
	case <-ctx.Done():
		id.close()
		return true, nil
	}
	result := make(chan error)
	gaveUp := make(chan struct{})
	go func() {
		err := id.raw.ResolveRoute(resolveTimeout)
		<-h.survey.routing
		select {
		case result <- err:
		case <-gaveUp:
			id.close()
		}
	}()
	select {
	case err := <-result:
		return false, err
	case <-ctx.Done():
	}
	select {
	case err := <-result:
		return false, err
	case <-time.After(routeGrace):
		close(gaveUp)
		return true, nil
	}
}

func (id *cmID) setTrafficClass(class uint8) error {
	if class == 0 {
		return nil
	}
	return opError(fmt.Sprintf("set traffic class %d", class), "", id.raw.SetTOS(class))
}
