package conn

import (
	"context"
	"net"
)

// DialMessages is [Transport.DialContext] for messages. The peer must listen with
// [Transport.ListenMessages].
func (t *Transport) DialMessages(ctx context.Context, network, address string) (*MessageConn, error) {
	return newMessageConn(t.dial(ctx, network, address, true))
}

// A MessageListener accepts message connections.
type MessageListener struct{ inner net.Listener }

// ListenMessages is [Transport.Listen] for messages. It turns away clients that
// want a stream.
func (t *Transport) ListenMessages(network, address string) (*MessageListener, error) {
	inner, err := t.listenOn(network, address, true)
	if err != nil {
		return nil, err
	}
	return &MessageListener{inner}, nil
}

// Accept waits for the next connection. It never returns one client's failure.
func (l *MessageListener) Accept() (*MessageConn, error) {
	if l.isZero() {
		return nil, &net.OpError{Op: "accept", Net: "tcp", Err: errZeroMessageListener}
	}
	return newMessageConn(l.inner.Accept())
}

// Addr returns the listener's TCP address.
func (l *MessageListener) Addr() net.Addr {
	if l.isZero() {
		return nil
	}
	return l.inner.Addr()
}

// Close stops listening. Connections that were accepted live on.
func (l *MessageListener) Close() error {
	if l.isZero() {
		return &net.OpError{Op: "close", Net: "tcp", Err: errZeroMessageListener}
	}
	return l.inner.Close()
}

// MessageClient starts a message connection over c, whose other end must be given
// to [Transport.MessageServer]. It takes over c, even if it fails.
//
// If c is a [crypto/tls.Conn], the peer is authenticated and the token of the RDMA
// connection is hidden. What then crosses RDMA is not encrypted.
func (t *Transport) MessageClient(ctx context.Context, c net.Conn) (*MessageConn, error) {
	return t.messagesOver(ctx, c, "dial", func(ctx context.Context) (net.Conn, error) {
		t.keepAlive(c)
		return t.dialOver(ctx, c, true)
	})
}

// MessageServer is the other end of [Transport.MessageClient].
func (t *Transport) MessageServer(ctx context.Context, c net.Conn) (*MessageConn, error) {
	return t.messagesOver(ctx, c, "accept", func(ctx context.Context) (net.Conn, error) {
		stopRDMA := t.side.Listen()
		defer stopRDMA()
		return t.handshakeAsListener(ctx, c, true)
	})
}

func (t *Transport) messagesOver(ctx context.Context, c net.Conn, op string, shake func(context.Context) (net.Conn, error)) (*MessageConn, error) {
	if isNil(c) {
		return nil, &net.OpError{Op: op, Net: "tcp", Err: errNilConn}
	}
	err := errNilContext
	if ctx != nil {
		err = t.beginCall("tcp")
	}
	if err != nil {
		_ = c.Close()
		return nil, opError(c, op, err)
	}
	defer t.busy.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(t.ctx, cancel)()
	own, err := t.handOut(shake(ctx))
	return newMessageConn(own, opError(c, op, err))
}
