package handshake

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/wire"
)

// Lines carries one side's handshake. Receive may overlap Send, and never reads
// beyond a line. The caller bounds how long each may take.
type Lines interface {
	Send(*wire.Line) error
	Receive() (*wire.Line, error)
}

// words returns the word that starts each of this side's lines, and the peer's.
func words(dialler bool) (own, peer string) {
	if dialler {
		return wire.DiallerWord, wire.ListenerWord
	}
	return wire.ListenerWord, wire.DiallerWord
}

// A Socket carries lines at the start of a connection.
type Socket struct {
	Conn    net.Conn
	Dialler bool

	greeted bool // Greeting has already taken the first word of the next line.
}

// Greeting waits until it can tell whether the peer speaks verbline. If not, the
// error is [wire.ErrNotVerbline]. It returns the bytes that it had to take from
// the socket, which are none where it can peek.
func (s *Socket) Greeting() ([]byte, error) {
	_, word := words(s.Dialler)
	decided := func(seen string) bool { return seen == word || !strings.HasPrefix(word, seen) }
	if seen, err := peek(s.Conn, len(word), decided); !errors.Is(err, errNoPeek) {
		if err == nil && seen != word {
			err = wire.ErrNotVerbline
		}
		return nil, err
	}
	seen, err := wire.ReadWord(s.Conn, word)
	s.greeted = err == nil
	return seen, err
}

// GreetingWithin is [Socket.Greeting] under a read deadline, which it leaves set.
func (s *Socket) GreetingWithin(timeout time.Duration) (seen []byte, err error) {
	// If this process was paused, the deadline may pass although the greeting has
	// arrived. A second, short wait finds it.
	for _, wait := range []time.Duration{timeout - timeout/10, timeout / 10} {
		_ = s.Conn.SetReadDeadline(time.Now().Add(wait)) // On a closed socket the read fails too.
		seen, err = s.Greeting()
		if len(seen) > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return seen, err
}

var errNoPeek = errors.New("the socket cannot be peeked at")

// Send implements [Lines].
func (s *Socket) Send(line *wire.Line) error {
	word, _ := words(s.Dialler)
	encoded, err := line.Encode(word)
	if err == nil {
		_, err = s.Conn.Write(encoded)
	}
	return err
}

// Receive implements [Lines].
func (s *Socket) Receive() (*wire.Line, error) {
	_, word := words(s.Dialler)
	var in io.Reader = s.Conn
	if s.greeted {
		s.greeted, in = false, io.MultiReader(bytes.NewReader([]byte(word)), in)
	}
	return wire.ReadLine(in, word)
}

// AddrPort returns a socket's address in the form that two hosts can compare.
func AddrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	ap := tcp.AddrPort()
	if !ap.IsValid() {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ap.Addr().Unmap().WithZone(""), ap.Port())
}

// An Inbox holds the handshake lines that an engine has received. It has room for
// all that a peer may send without waiting for an answer.
type Inbox struct {
	dialler bool
	lines   chan *wire.Line
}

// NewInbox returns the inbox of one side.
func NewInbox(dialler bool) Inbox { return Inbox{dialler, make(chan *wire.Line, 3)} }

// Line decodes and queues a line, which the connection has received.
func (in Inbox) Line(encoded []byte) error {
	_, word := words(in.dialler)
	line, err := wire.ReadLine(bytes.NewReader(encoded), word)
	if err != nil {
		return err
	}
	select {
	case in.lines <- line:
		return nil
	default:
		return errors.New("handshake lines out of turn")
	}
}

// A LineSender sends a line inside a connection. It is told which line is a yes.
type LineSender func(line []byte, yes bool) error

// Tunnel returns lines that go through a connection, until ctx ends.
func (in Inbox) Tunnel(ctx context.Context, send LineSender) Lines { return tunnel{in, ctx, send} }

type tunnel struct {
	Inbox
	ctx  context.Context
	send LineSender
}

func (t tunnel) Send(line *wire.Line) error {
	word, _ := words(t.dialler)
	encoded, err := line.Encode(word)
	if err != nil {
		return err
	}
	return t.send(encoded, line.Verdict != nil && line.Verdict.Refusal == nil)
}

func (t tunnel) Receive() (*wire.Line, error) {
	select {
	case line := <-t.lines:
		return line, nil
	case <-t.ctx.Done():
		return nil, net.ErrClosed
	}
}
