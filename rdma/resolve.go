package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	// resolveTimeout is for the kernel; a context usually ends the wait sooner.
	resolveTimeout = 2 * time.Second

	routeHint = "both hosts need an address on an RDMA interface, and a route between them; " + doctorHint
)

// Resolve finds the local device that leads to dst, and returns a queue pair on
// it. Post receives, then call [QueuePair.Connect].
func (h *Host) Resolve(ctx context.Context, dst netip.AddrPort, opts Options) (*QueuePair, error) {
	if err := checkCall(ctx, h); err != nil {
		return nil, err
	}
	id, err := h.resolveFrom(ctx, netip.Addr{}, dst, opts)
	if err != nil && opts.Selector != (Selector{}) && errors.Is(err, ErrNoRoute) {
		// The route may prefer another device on the same network.
		for _, src := range h.addressesOf(opts.Selector) {
			if src.Is4() != dst.Addr().Is4() {
				continue
			}
			if other, otherErr := h.resolveFrom(ctx, src, dst, opts); otherErr == nil {
				id, err = other, nil
				break
			}
		}
	}
	if err != nil {
		return nil, err
	}
	return h.queuePairFor(id, opts)
}

func (h *Host) resolveFrom(ctx context.Context, src netip.Addr, dst netip.AddrPort, opts Options) (_ *cmID, err error) {
	id, err := h.newID()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			id.close()
		}
	}()
	op := "resolve " + dst.Addr().String()
	noRoute := func(err error) error {
		if verbs.IsShortage(err) {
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
	if err := id.raw.ResolveRoute(resolveTimeout); err != nil {
		return nil, noRoute(err)
	}
	if _, err := id.await(ctx, op, nil, verbs.CMRouteResolved); err != nil {
		return nil, err
	}
	return id, nil
}

func (id *cmID) setTrafficClass(class uint8) error {
	if class == 0 {
		return nil
	}
	return opError(fmt.Sprintf("set traffic class %d", class), "", id.raw.SetTOS(class))
}
