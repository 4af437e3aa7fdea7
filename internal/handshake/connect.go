package handshake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A route is an RDMA address together with the host that offered it, so that no host
// can get another's address remembered as dead.
type route struct{ host, offered netip.Addr }

// rememberPaths notes which paths worked and which failed, given the handshake's refusal,
// if any. A dial that was hurried or overloaded is no judge of a failure.
func (d *dialAttempt) rememberPaths(refusal *Refusal) {
	if d.via.IsValid() && (refusal == nil || refusal.Code == Path) {
		d.tried[d.via] = refusal
	}
	fair := d.allowed >= minTimeToJudge && (refusal == nil || refusal.Code != Overload)
	for addr, failure := range d.tried {
		if failure == nil || fair {
			d.deadPaths.Put(route{d.Remote.Addr(), addr}, failure)
		}
	}
}

// recentFailure returns why addr failed recently, or nil.
func (d *dialAttempt) recentFailure(addr netip.Addr) *Refusal {
	return d.deadPaths.Get(route{d.Remote.Addr(), addr})
}

// skip returns why not to try addr, or nil. Only a dial that can go on over TCP is spared
// the wait for a known failure; the others find out when the path has mended.
func (d *dialAttempt) skip(addr netip.Addr) *Refusal {
	if d.Again || d.Strict || d.offer.Strict {
		return nil
	}
	return d.recentFailure(addr)
}

// connect tries the offered endpoints in turn, and returns the most telling error.
func (d *dialAttempt) connect() error {
	var failure error
	candidates := d.candidates()
	for i, endpoint := range candidates {
		err := d.try(endpoint, i == len(candidates)-1)
		if err == nil {
			return nil
		}
		if failure == nil || errors.Is(failure, rdma.ErrNoRoute) && !errors.Is(err, rdma.ErrNoRoute) {
			failure = err
		}
		if d.ctx.Err() != nil {
			break
		}
	}
	return cmp.Or(failure, d.noCandidates())
}

func (d *dialAttempt) noCandidates() error {
	err := &rdma.OpError{Op: "choose an address", Err: rdma.ErrNoRoute,
		Hint: "the peer has no IP address on an RDMA device, and no port on this host's fabric"}
	if len(d.offer.Endpoints) == 0 {
		return err
	}
	err.Hint = fmt.Sprintf("it offers %v, but Config.Networks allows only %v", d.offer.Endpoints[0].Addr.Addr(), d.Networks)
	return &Refusal{Code: NoRoute, Err: err, byChoice: true}
}

// candidates puts first the address that TCP reached, then those of its family, and last
// those that failed recently.
func (d *dialAttempt) candidates() []wire.Endpoint {
	rank := func(e wire.Endpoint) int {
		switch addr := e.Addr.Addr(); {
		case d.recentFailure(addr) != nil:
			return 3
		case addr == d.Remote.Addr():
			return 0
		case addr.Is4() == d.Remote.Addr().Is4():
			return 1
		}
		return 2
	}
	list := slices.DeleteFunc(slices.Clone(d.offer.Endpoints), func(e wire.Endpoint) bool {
		return !e.Addr.IsValid() || !d.allows(e.Addr.Addr())
	})
	slices.SortStableFunc(list, func(a, b wire.Endpoint) int { return rank(a) - rank(b) })
	return list
}

// try gives an endpoint half the time that is left, so that a dead one does not
// hide the next.
func (d *dialAttempt) try(endpoint wire.Endpoint, last bool) error {
	addr := endpoint.Addr.Addr()
	if refusal := d.skip(addr); refusal != nil {
		return refusal
	}
	ctx := d.ctx
	if !last {
		deadline, _ := ctx.Deadline()
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	r := request{host: d.Host, options: d.options, endpoint: endpoint, token: d.offer.Token, pathTimeout: d.pathTimeout}
	send := r.repeat
	if endpoint.IWARP || d.recentFailure(addr) != nil {
		send = r.once // On iWARP, TCP does the repeating, and a dead path is probed again anyway.
	}
	result := send(ctx)
	d.link, d.timedOut = result.link, d.timedOut || errors.Is(ctx.Err(), context.DeadlineExceeded)
	if result.sent {
		d.via = addr
	}
	if errors.Is(result.err, rdma.ErrNoRoute) || errors.Is(result.err, rdma.ErrUnreachable) {
		d.tried[addr] = Classify(result.err)
	}
	return result.err
}
