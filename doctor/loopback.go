package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/size"
)

// loopbackWithin is longer than a handshake's own limit, whose error says more.
const loopbackWithin = 30 * time.Second

// loopbackSizes go eagerly and, where memory allows, by rendezvous.
var loopbackSizes = []int{4 << 10, 256 << 10}

// loopback reports whether any of the ports carried data.
func (e *exam) loopback(ctx context.Context, ports []port) (works bool) {
	if len(ports) == 0 {
		e.skip("no port is usable", checkLoopback)
	}
	for _, p := range ports {
		cfg := e.cfg
		cfg.Device, cfg.Dialer = portName(p.Selector), nil
		info, stats, err := echo(ctx, cfg)
		switch {
		case err == nil:
			works = true
			e.pass(checkLoopback, cfg.Device, "checked data went both ways over %s: %s eagerly and %s by rendezvous",
				info.Protocol, size.Format(stats.Eager.Bytes), size.Format(stats.Rendezvous.Bytes))
		case ctx.Err() != nil:
			e.fail(checkLoopback, cfg.Device, interrupted(), context.Cause(ctx).Error())
		default:
			e.fail(checkLoopback, cfg.Device, diagnose(err), describe(err))
		}
	}
	return works
}

// echo connects a Transport to itself, and sends data there and back.
func echo(ctx context.Context, cfg conn.Config) (info conn.Info, stats conn.ConnStats, err error) {
	ctx, cancel := context.WithTimeout(ctx, loopbackWithin)
	defer cancel()
	t, err := conn.NewTransport(cfg)
	if err != nil {
		return info, stats, err
	}
	defer t.Close()
	defer context.AfterFunc(ctx, func() { _ = t.Close() })() // It ends every call below.

	client, server, err := connectToSelf(ctx, t)
	if err != nil {
		return info, stats, err
	}
	for _, n := range loopbackSizes {
		err = sendAndCompare(client, server, n)
		if err == nil {
			err = sendAndCompare(server, client, n)
		}
		if err != nil {
			return info, stats, cmp.Or(ctx.Err(), err)
		}
	}
	info, _ = conn.InfoOf(client)
	stats, _ = conn.StatsOf(client)
	return info, stats, info.Fallback
}

var errNoLoopback = errors.New("cannot listen on 127.0.0.1 or ::1")

func connectToSelf(ctx context.Context, t *conn.Transport) (client, server net.Conn, err error) {
	l, err := t.Listen("tcp", "127.0.0.1:0")
	if errors.As(err, new(*conn.FallbackError)) || ctx.Err() != nil {
		return nil, nil, cmp.Or(err, ctx.Err())
	}
	if err != nil {
		l, err = t.Listen("tcp", "[::1]:0")
		if err != nil {
			return nil, nil, fmt.Errorf("%w: %w", errNoLoopback, err)
		}
	}
	defer l.Close()
	client, err = t.DialContext(ctx, "tcp", l.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	server, err = l.Accept()
	return client, server, err
}

// sendAndCompare sends n random bytes, and compares what arrives.
func sendAndCompare(from, to net.Conn, n int) error {
	sent, got := make([]byte, n), make([]byte, n)
	_, _ = rand.Read(sent) // It never fails.
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		written <- err
	}()
	if _, err := io.ReadFull(to, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("%d bytes arrived changed", n)
	}
	return <-written
}
