package handshake

import (
	"sync"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// keepListening is how long a dialler's listener outlasts its last use. That bridges the gap
// from a yes to its connection, and spares short connections the binding.
const keepListening = 5 * time.Second

// Contacts are what the yeses of a connection's first handshake have carried.
type Contacts struct{ own, peer *wire.Contact }

// withTethersIfUseful takes [wire.Tethers] out of features on a host with one port, whose
// connections then pay nothing for it. A port that has gone down since still counts.
func (s *Side) withTethersIfUseful(features wire.Features, patience time.Duration) wire.Features {
	if features.Has(wire.Tethers) && (s.Disabled || !portHooks.HadSeveral(s.Host, s.Options, patience)) {
		return features &^ wire.Tethers
	}
	return features
}

// exchangeContacts returns lines that fill in the contacts, if this is the first handshake
// with a peer that has the feature. Otherwise the contacts are nil.
func (s *Side) exchangeContacts(lines Lines, peer wire.Features, call Call, dialler bool) (Lines, *Contacts) {
	if call.Again || !(s.Features & peer).Has(wire.Tethers) {
		return lines, nil
	}
	c := new(Contacts)
	own := func() *wire.Contact {
		c.own = s.contact(newSecret(), dialler)
		return c.own
	}
	return contactLines{lines, own, func(peer *wire.Contact) { c.peer = peer }}, c
}

// contactLines add a contact to this side's yes, and pass on the one in the peer's.
type contactLines struct {
	Lines
	own   func() *wire.Contact
	heard func(*wire.Contact)
}

func isYes(line *wire.Line) bool { return line.Verdict != nil && line.Verdict.Refusal == nil }

func (l contactLines) Send(line *wire.Line) error {
	if isYes(line) {
		line.Verdict.Contact = l.own()
	}
	return l.Lines.Send(line)
}

func (l contactLines) Receive() (*wire.Line, error) {
	line, err := l.Lines.Receive()
	if err == nil && isYes(line) {
		l.heard(line.Verdict.Contact)
	}
	return line, err
}

// contact lists where this side takes requests for a tether. If it is the listener,
// [Side.Listen] must be in force.
func (s *Side) contact(secret []byte, dialler bool) *wire.Contact {
	c := &wire.Contact{Secret: secret}
	if s.ByHand {
		return c
	}
	listener, listed := s.currentListener(), &s.listed
	if dialler {
		listener, listed = s.diallerPort.hold(s), &s.diallerPort.listed
		defer s.diallerPort.release()
	}
	endpoints, _ := listener.Endpoints() // With none, only this side can make a tether.
	for _, e := range endpoints {
		if s.allows(e.Addr.Addr()) {
			c.Endpoints = append(c.Endpoints, wire.Endpoint(e))
		}
	}
	c.Endpoints = shorten(listener, listed.addLost(listener, c.Endpoints))
	return c
}

// listedEndpoints are the last that each of a listener's ports had. A port that is repaired
// gets them again, so a connection that is made meanwhile should know them.
type listedEndpoints struct {
	mu       sync.Mutex
	listener *rdma.Listener
	byPort   map[ports.ID][]wire.Endpoint
}

// addLost returns the listener's endpoints, and then those of the ports that have none now.
func (l *listedEndpoints) addLost(listener *rdma.Listener, endpoints []wire.Endpoint) []wire.Endpoint {
	now := map[ports.ID][]wire.Endpoint{}
	for i, port := range portsOf(listener, endpoints) {
		now[port] = append(now[port], endpoints[i])
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for port, earlier := range l.byPort {
		if l.listener == listener && now[port] == nil {
			now[port], endpoints = earlier, append(endpoints, earlier...)
		}
	}
	l.listener, l.byPort = listener, now
	return endpoints
}

// listenAsDialler is [Side.Listen] for the end that dialled.
func (s *Side) listenAsDialler() (stop func()) {
	s.diallerPort.hold(s)
	return s.diallerPort.release
}

// Close frees what the side has kept for later connections. It must have none.
func (s *Side) Close() { s.diallerPort.closeIfIdle() }

// A diallerPort takes requests for tethers to the connections that a side has dialled,
// since their listener may be the first to see a rail fail. It listens on free ports,
// because a server on this host may have the same settings.
type diallerPort struct {
	listed listedEndpoints

	mu       sync.Mutex
	listener *rdma.Listener
	users    int
	idle     *time.Timer
	closed   chan struct{} // It is closed once the last listener that was given up has been.
}

func (p *diallerPort) hold(s *Side) *rdma.Listener {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener == nil {
		p.listener = s.Host.Listen(0, s.Options, s.anchors.route)
		p.idle = time.AfterFunc(keepListening, p.closeIfIdle)
	}
	p.users++
	return p.listener
}

func (p *diallerPort) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.users--
	if p.users == 0 {
		p.idle.Reset(keepListening)
	}
}

// closeIfIdle also waits for a closing that is under way.
func (p *diallerPort) closeIfIdle() {
	p.mu.Lock()
	listener, earlier := p.listener, p.closed
	if p.users == 0 && listener != nil {
		p.idle.Stop()
		p.listener, p.closed = nil, make(chan struct{})
		defer close(p.closed)
		defer listener.Close()
	}
	p.mu.Unlock()
	if earlier != nil {
		<-earlier
	}
}
