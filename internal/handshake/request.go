package handshake

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/internal/workers"
	"github.com/verbline/verbline/rdma"
)

const (
	// portTries is how often to try one endpoint. On iWARP the local port that rdma_cm
	// picks may be that of an earlier connection to it, which is still closing.
	portTries = 8

	// repeatAfter is when a request that has had no answer is first repeated. It is a
	// datagram, which the kernel itself would send again only after more than 4 s.
	repeatAfter = 500 * time.Millisecond
)

// A request asks an endpoint for a connection through rdma_cm.
type request struct {
	host     *rdma.Host
	workers  *workers.Pool
	options  rdma.Options
	source   netip.Addr // If it is not valid, the routes choose.
	endpoint wire.Endpoint
	token    []byte
	made     func() // It is called whenever a queue pair has been made.

	pathTimeout time.Duration
}

// A reply is what came of a request. Exactly one of link and err is set.
type reply struct {
	link *rc.Link
	err  error
	sent bool // The request got as far as the wire.
}

// repeat sends the request, and sends it again on fresh ids while it has no answer. The
// earlier ones stay out, since the listener may only be slow, and takes the token once.
func (r request) repeat(ctx context.Context) reply {
	ctx, cancel := context.WithCancel(ctx)
	replies, out := make(chan reply), 0
	send := func() {
		out++
		r.workers.Go(func() { replies <- r.once(ctx) })
	}
	defer func() {
		cancel()
		for range out {
			if spare := <-replies; spare.link != nil {
				spare.link.Discard()
			}
		}
	}()

	send()
	wait := repeatAfter
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
			send()
			wait *= 2
			timer.Reset(wait)
		case got := <-replies:
			out--
			if got.err == nil || out == 0 {
				return got
			}
			timer.Stop() // Most likely another of them has spent the token.
		}
	}
}

// once sends the request, from whichever local port is free.
func (r request) once(ctx context.Context) reply {
	got := r.send(ctx)
	for tries := 1; tries < portTries && (errors.Is(got.err, syscall.EADDRINUSE) || errors.Is(got.err, syscall.EADDRNOTAVAIL)); tries++ {
		got = r.send(ctx)
	}
	return got
}

func (r request) resolve(ctx context.Context) (*rdma.QueuePair, error) {
	if r.source.IsValid() {
		return portHooks.ResolveFrom(ctx, r.host, r.options, r.source, r.endpoint.Addr)
	}
	return r.host.Resolve(ctx, r.endpoint.Addr, r.options)
}

func (r request) send(ctx context.Context) reply {
	qp, err := r.resolve(ctx)
	if err != nil {
		return reply{err: err}
	}
	r.made()
	if port := qp.Port(); port.IWARP != r.endpoint.IWARP {
		qp.Close()
		return reply{err: &rdma.OpError{Op: "reach " + r.endpoint.Addr.Addr().String(), Device: port.Device, Err: rdma.ErrNoRoute,
			Hint: "only one of the two devices speaks iWARP; set both to the same protocol"}}
	}
	qp.SetPathTimeout(r.pathTimeout)
	link, err := rc.New(qp)
	if err != nil {
		return reply{err: err}
	}
	if err := qp.Connect(ctx, wire.AppendRequest(nil, r.token, qp.Port().MTU), r.endpoint.MTU); err != nil {
		link.Discard()
		return reply{err: err, sent: true}
	}
	return reply{link: link, sent: true}
}
