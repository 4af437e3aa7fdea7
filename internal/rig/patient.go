package rig

import (
	"net"
	"sync/atomic"
	"time"
)

// A patientSocket ignores read deadlines until its peer's first bytes have come.
// On a loaded machine a handshake would otherwise take a late greeting for a peer
// without verbline, and fall back to TCP before the test had begun.
type patientSocket struct {
	net.Conn
	greeted atomic.Bool
}

func (s *patientSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	s.greeted.Store(true)
	return n, err
}

func (s *patientSocket) SetReadDeadline(t time.Time) error {
	if !s.greeted.Load() {
		return nil
	}
	return s.Conn.SetReadDeadline(t)
}

func (s *patientSocket) NetConn() net.Conn { return s.Conn }

// patient makes a socket a patientSocket in real time.
func (c *Clock) patient(socket net.Conn) net.Conn {
	if c.real {
		return &patientSocket{Conn: socket}
	}
	return socket
}

// A patientListener accepts sockets that suit its clock.
type patientListener struct {
	net.Listener
	clock *Clock
}

func (l patientListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.clock.patient(socket), nil
}
