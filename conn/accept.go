package conn

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// A client that is silent for this long is assumed to have no verbline, and to be
// waiting for the server to speak first. The limit for a stream outlasts one
// retransmission. A message listener can only turn such a client away, so it waits
// longer for a late hello.
const (
	helloWithin        = 250 * time.Millisecond
	messageHelloWithin = 3 * time.Second
)

var errPlainClient = &handshake.Refusal{Code: handshake.PlainPeer,
	Err: errors.New("the client sent no verbline hello: it has no verbline, no RDMA device, or the mode TCPOnly")}

// handshakeAsListener conducts the listener's handshake, and takes over socket.
func (t *Transport) handshakeAsListener(ctx context.Context, socket net.Conn, messages bool) (net.Conn, error) {
	t.keepAlive(socket)
	greetingTimeout := helloWithin
	if messages {
		greetingTimeout = messageHelloWithin
	} else if t.side.Strict {
		greetingTimeout = handshakeWithin
	}

	var seen []byte
	var silent bool
	outcome, err := closeOnCancel(ctx, socket, func() (outcome handshake.Outcome, err error) {
		lines := &handshake.Socket{Conn: socket}
		began := time.Now()
		seen, err = lines.GreetingWithin(greetingTimeout)
		silent = errors.Is(err, os.ErrDeadlineExceeded)
		if silent || errors.Is(err, wire.ErrNotVerbline) || errors.Is(err, io.EOF) {
			if messages {
				return outcome, turnAway(socket)
			}
			return handshake.Outcome{Refusal: errPlainClient}, nil
		}
		_ = socket.SetDeadline(began.Add(handshakeWithin)) // On a closed socket the next call fails too.
		var line *wire.Line
		if err == nil {
			line, err = lines.Receive()
		}
		if err != nil {
			return outcome, err
		}
		return t.side.Answer(ctx, lines, line.Hello, handshake.CallOn(socket, messages))
	})

	switch {
	case err != nil:
		_ = socket.Close()
		return nil, err
	case outcome.Refusal != errPlainClient || t.side.Strict:
		return t.establish(socket, outcome, role{messages: messages})
	case silent && len(seen) == 0:
		return t.newPlainConn(socket, errPlainClient, nil, wire.DiallerWord)
	}
	return t.newPlainConn(socket, errPlainClient, seen, "")
}

// turnAway tells a client that sent no hello that this listener serves only messages.
func turnAway(socket net.Conn) error {
	_ = socket.SetDeadline(time.Now().Add(helloWithin))
	if _, err := io.WriteString(socket, wire.NotAStream); err == nil {
		// Closing with bytes unread would send a reset, which can overtake the text.
		_, _ = io.Copy(io.Discard, socket)
	}
	return ErrMismatch
}
