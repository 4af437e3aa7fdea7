package shm

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
)

// backlog leaves room for the dialler behind strangers who have read the name in /proc.
const backlog = 16

// A Meeting is one side's part in making a link. The handshake's lines say when each step
// is due, so none of them waits.
//
//	Listener   Invite           Admit
//	Dialler            Visit           Finish
type Meeting struct {
	// The listener gives these to the dialler.
	Name, Token [SecretSize]byte

	listener, socket socket // Each is -1 while there is none.
	own              segment
}

func newStreamSocket() (socket, error) {
	if err := checkUnclosed(); err != nil {
		return -1, err
	}
	return newSocket(unix.SOCK_STREAM)
}

// Invite listens under a random name.
func Invite() (*Meeting, error) {
	s, err := newStreamSocket()
	if err != nil {
		return nil, err
	}
	m := &Meeting{listener: s, socket: -1}
	_, _ = rand.Read(m.Name[:]) // It never fails.
	_, _ = rand.Read(m.Token[:])
	err = unix.Bind(int(s), m.address())
	if err == nil {
		err = unix.Listen(int(s), backlog)
	}
	if err != nil {
		s.close()
		return nil, systemError("listen on an abstract socket", err)
	}
	return m, nil
}

// address is made from the name, so that a listener cannot send a dialler to any other service.
func (m *Meeting) address() *unix.SockaddrUnix { return abstract(hex.EncodeToString(m.Name[:])) }

// Visit connects to the listener, and leaves the token and this side's ring there.
func Visit(name, token [SecretSize]byte) (*Meeting, error) {
	s, err := newStreamSocket()
	if err != nil {
		return nil, err
	}
	s.keepUrgentData()
	m := &Meeting{Name: name, Token: token, listener: -1, socket: s}
	switch err = unix.Connect(int(s), m.address()); {
	case errors.Is(err, unix.ECONNREFUSED):
		err = ErrElsewhere
	case err != nil:
		err = systemError("connect to an abstract socket", err)
	default:
		err = m.passOwn()
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func (m *Meeting) passOwn() error {
	own, fd, err := makeSegment(firstSegments)
	if err != nil {
		return err
	}
	defer closeFile(fd)
	m.own = own
	return m.socket.pass(m.Token[:], fd)
}

var errNoToken = errors.New("the peer did not bring the token and its ring")

// takePeers maps the ring that has come on s with the token.
func (m *Meeting) takePeers(s socket) (segment, error) {
	token, fd, err := s.receive(new(receipt))
	defer dropFile(fd)
	switch {
	case errors.Is(err, ErrShortage):
		return segment{}, err
	case fd < 0 || subtle.ConstantTimeCompare(token, m.Token[:]) != 1:
		return segment{}, errNoToken
	}
	peers, err := mapSegment(fd, firstSize)
	if err != nil && !errors.Is(err, ErrShortage) && !errors.Is(err, ErrUnavailable) {
		err = fmt.Errorf("the peer sent %w", err)
	}
	return peers, err
}

// Admit finds the dialler among the visitors, and gives it this side's ring.
func (m *Meeting) Admit() (link.Polled, error) {
	for range backlog + 1 {
		visitor, err := m.listener.accept()
		if errors.Is(err, errNoVisitor) {
			break
		} else if err != nil {
			return nil, err
		}
		peers, err := m.takePeers(visitor)
		if errors.Is(err, errNoToken) {
			visitor.drop()
			continue
		}
		m.socket = visitor
		m.stopListening()
		if err == nil {
			err = m.passOwn()
		}
		if err != nil {
			peers.free()
			return nil, err
		}
		return m.link(peers)
	}
	return nil, errNoToken
}

// Finish takes the listener's ring.
func (m *Meeting) Finish() (link.Polled, error) {
	peers, err := m.takePeers(m.socket)
	if err != nil {
		return nil, err
	}
	return m.link(peers)
}

func (m *Meeting) link(peers segment) (link.Polled, error) {
	l, err := newLink(m.socket, m.own, peers)
	m.socket, m.own = -1, segment{}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (m *Meeting) stopListening() {
	if m.listener >= 0 {
		m.listener.dropListener()
		m.listener = -1
	}
}

// Close frees whatever no link has taken over.
func (m *Meeting) Close() {
	m.stopListening()
	if m.socket >= 0 {
		m.socket.drop()
		m.socket = -1
	}
	m.own.free()
}
