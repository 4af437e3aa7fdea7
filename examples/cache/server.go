package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"

	"github.com/verbline/verbline/conn"
)

// A server keeps the directory, and never touches the store itself.
//
// It trusts its clients: each has a window on the whole store, and only the protocol
// keeps it to the blocks that it has leased.
type server struct {
	listener  *conn.MessageListener
	stop      context.CancelFunc
	serving   sync.WaitGroup
	store     conn.Buffer
	directory *directory
}

func listen(ctx context.Context, t *conn.Transport, address string, blocks int) (*server, error) {
	store, err := t.Alloc(blocks * blockSize)
	if err != nil {
		return nil, err
	}
	// Without Pin, a store that is too large for the limits would be served slowly, by copying.
	if err := t.Pin(ctx, store); err != nil {
		return nil, errors.Join(err, store.Release())
	}
	l, err := t.ListenMessages("tcp", address)
	if err != nil {
		return nil, errors.Join(err, store.Release())
	}

	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	s := &server{listener: l, stop: stop, store: store, directory: newDirectory(blocks)}
	s.serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			s.serving.Go(func() {
				if err := s.serve(ctx, c); !errors.Is(err, io.EOF) && ctx.Err() == nil {
					log.Print(err)
				}
			})
		}
	})
	return s, nil
}

// serve gives a client its window, answers its requests, and closes c.
func (s *server) serve(ctx context.Context, c *conn.MessageConn) error {
	held := leases{directory: s.directory, byNumber: map[int]lease{}}
	// Close revokes the window. Until then a late write could land in a block, so the
	// client's leases must end after it.
	defer held.abandon()
	defer c.Close()

	view := s.store.Slice(0, len(s.store.Bytes())) // The window takes this over, and the store stays ours.
	w, err := c.Expose(ctx, view, conn.MayGet|conn.MayPut)
	if err != nil {
		return errors.Join(err, view.Release())
	}
	handle, _ := w.Handle().MarshalBinary() // It never fails.
	if err := c.Send(ctx, handle); err != nil {
		return err
	}
	for {
		req, err := receive[request](ctx, c)
		if err != nil {
			return err
		}
		rep, err := held.answer(req)
		if err != nil && !errors.As(err, &rep.Refusal) {
			return fmt.Errorf("the client at %s: %w", c.RemoteAddr(), err)
		}
		if err := send(ctx, c, rep); err != nil {
			return err
		}
	}
}

func (s *server) Addr() string { return s.listener.Addr().String() }

func (s *server) Close() error {
	s.stop()
	err := s.listener.Close()
	s.serving.Wait()
	return errors.Join(err, s.store.Release())
}
