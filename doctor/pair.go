package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/verbline/verbline/conn"
)

// A pair is a Transport's connection to itself.
type pair struct {
	transport      *conn.Transport
	client, server end
}

// An end is a stream or a message connection.
type end struct {
	stream   net.Conn
	messages *conn.MessageConn
}

func (e end) info() conn.Info {
	if e.messages != nil {
		return e.messages.Info()
	}
	info, _ := conn.InfoOf(e.stream)
	return info
}

// close ignores errors, since what was sent has been compared or has failed.
func (e end) close() {
	if e.messages != nil {
		_ = e.messages.Close()
		return
	}
	_ = e.stream.Close()
}

var errNoLoopback = errors.New("cannot listen on 127.0.0.1 or ::1")

// connectToSelf leaves what a failure has opened for t's Close.
func connectToSelf(ctx context.Context, t *conn.Transport, messages bool) (p pair, err error) {
	p.transport = t
	if messages {
		p.client.messages, p.server.messages, err = connectBy(ctx, t.ListenMessages, t.DialMessages)
	} else {
		p.client.stream, p.server.stream, err = connectBy(ctx, t.Listen, t.DialContext)
	}
	return p, err
}

// A listener accepts streams or message connections.
type listener[C any] interface {
	Accept() (C, error)
	Addr() net.Addr
	Close() error
}

func connectBy[C any, L listener[C]](
	ctx context.Context, listen func(network, address string) (L, error), dial func(ctx context.Context, network, address string) (C, error),
) (client, server C, err error) {
	l, err := listen("tcp", "127.0.0.1:0")
	if errors.As(err, new(*conn.FallbackError)) {
		return client, server, err
	}
	if ctx.Err() != nil {
		return client, server, ctx.Err()
	}
	if err != nil {
		l, err = listen("tcp", "[::1]:0")
		if err != nil {
			return client, server, fmt.Errorf("%w: %w", errNoLoopback, err)
		}
	}
	defer l.Close()
	client, err = dial(ctx, "tcp", l.Addr().String())
	if err == nil {
		server, err = l.Accept()
	}
	return client, server, err
}
