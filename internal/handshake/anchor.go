package handshake

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/tether"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// maxAccepting bounds the requests for a tether that one connection has under way.
const maxAccepting = 4

// An Anchor is where tethers to one end of a connection begin and end. It is safe for
// concurrent use.
type Anchor struct {
	side     *Side
	call     Call
	dialler  bool
	accepted func(link.Tether)

	ctx       context.Context
	cancel    context.CancelFunc
	accepting chan struct{}
	busy      sync.WaitGroup

	mu     sync.Mutex
	secret []byte // It is set while the anchor is open.
	stop   func() // It lets go of the listener.
	peer   wire.Contact
}

// NewAnchor returns the anchor of a connection that has [wire.Tethers]. It passes the
// peer's tethers to accepted, once it has been given contacts. The caller must close it.
func (s *Side) NewAnchor(call Call, dialler bool, accepted func(link.Tether)) *Anchor {
	a := &Anchor{side: s, call: call, dialler: dialler, accepted: accepted, accepting: make(chan struct{}, maxAccepting)}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	return a
}

// Note takes in what the connection's first handshake has exchanged.
func (a *Anchor) Note(c *Contacts) {
	if c == nil {
		return
	}
	if c.own != nil {
		a.open(c.own.Secret)
	}
	a.notePeer(c.peer)
}

// Lines returns lines for a later handshake, whose yeses keep the contacts up to date.
func (a *Anchor) Lines(lines Lines) Lines {
	own := func() *wire.Contact { return a.side.contact(a.open(newSecret()), a.dialler) }
	return contactLines{lines, own, a.notePeer}
}

func newSecret() []byte {
	secret := make([]byte, wire.TokenSize)
	_, _ = rand.Read(secret) // It never fails.
	return secret
}

// open takes requests that have secret, unless the anchor has one already. It returns
// the secret in force.
func (a *Anchor) open(secret []byte) []byte {
	listen := a.side.Listen
	if a.dialler {
		listen = a.side.listenAsDialler
	}
	stop := listen()

	a.mu.Lock()
	if a.secret == nil && a.ctx.Err() == nil {
		a.secret, a.stop, stop = secret, stop, func() {}
		a.side.anchors.add([wire.TokenSize]byte(secret), a)
	} else if a.secret != nil {
		secret = a.secret
	}
	a.mu.Unlock()
	stop()
	return secret
}

// notePeer keeps the endpoints that c lacks, since a rail that is down now may be repaired.
func (a *Anchor) notePeer(c *wire.Contact) {
	if c == nil || len(c.Secret) != wire.TokenSize {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	var endpoints []wire.Endpoint
	for _, e := range slices.Concat(c.Endpoints, a.peer.Endpoints) {
		known := slices.ContainsFunc(endpoints, func(newer wire.Endpoint) bool { return newer.Addr.Addr() == e.Addr.Addr() })
		if !known && len(endpoints) < maxEndpoints && e.Addr.IsValid() && e.Addr.Port() != unusedPort && a.side.allows(e.Addr.Addr()) {
			endpoints = append(endpoints, e)
		}
	}
	a.peer = wire.Contact{Secret: c.Secret, Endpoints: endpoints}
}

func (a *Anchor) peerContact() wire.Contact {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.peer
}

// CanTether reports whether the peer has given any endpoint.
func (a *Anchor) CanTether() bool { return len(a.peerContact().Endpoints) > 0 }

// Close makes the secret worthless, and waits for the requests that are under way.
func (a *Anchor) Close() {
	a.mu.Lock()
	a.cancel()
	secret, stop := a.secret, a.stop
	a.stop = func() {}
	a.mu.Unlock()
	if secret != nil {
		a.side.anchors.remove([wire.TokenSize]byte(secret))
		a.busy.Wait()
		stop()
	}
}

// tryAccept takes over a request that has the secret, or reports false. It does not block.
func (a *Anchor) tryAccept(r *rdma.Request) bool {
	select {
	case a.accepting <- struct{}{}:
	default:
		return false
	}
	a.busy.Go(func() {
		defer func() { <-a.accepting }()
		if t := a.accept(r); t != nil {
			a.accepted(t)
		}
	})
	return true
}

// accept returns nil if it fails. Only the dialler can do anything about that.
func (a *Anchor) accept(r *rdma.Request) *tether.Tether {
	// The dialler has stopped waiting by then, and so does not take this for a refusal.
	ctx, cancel := context.WithTimeout(a.ctx, tetherTimeout+time.Second)
	defer cancel()
	turn, ok := a.side.answering.Wait(ctx, devicePace)
	if !ok {
		r.Reject()
		return nil
	}
	defer turn.End()

	_, mtu, _ := wire.ParseRequest(r.Data())
	qp, err := r.QueuePair()
	if err != nil {
		return nil
	}
	t, err := tether.New(qp, false)
	if err != nil {
		return nil
	}
	if qp.Accept(ctx, mtu) != nil || t.Open(ctx) != nil {
		t.Destroy()
		return nil
	}
	return t
}

// anchors are a side's open anchors, by their secrets.
type anchors struct {
	mu       sync.Mutex
	bySecret map[[wire.TokenSize]byte]*Anchor
}

func (s *anchors) add(secret [wire.TokenSize]byte, a *Anchor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bySecret == nil {
		s.bySecret = map[[wire.TokenSize]byte]*Anchor{}
	}
	s.bySecret[secret] = a
}

func (s *anchors) remove(secret [wire.TokenSize]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.bySecret, secret)
}

// route passes a request to the anchor whose secret it carries, and rejects any other.
func (s *anchors) route(r *rdma.Request) {
	secret, _, ok := wire.ParseRequest(r.Data())
	s.mu.Lock()
	a := s.bySecret[secret]
	taken := ok && a != nil && a.tryAccept(r)
	s.mu.Unlock()
	if !taken {
		r.Reject()
	}
}
