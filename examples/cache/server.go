package main

import (
	"context"
	"errors"
	"io"
	"log"
	"sync"

	"github.com/verbline/verbline/conn"
)

const slots = 256

type server struct {
	listener *conn.MessageListener
	stop     context.CancelFunc
	serving  sync.WaitGroup

	mu    sync.Mutex // It orders the stores. Lookups take no lock.
	table conn.Buffer
}

func listen(t *conn.Transport, address string) (*server, error) {
	table, err := t.Alloc(slots * slotSize)
	if err != nil {
		return nil, err
	}
	l, err := t.ListenMessages("tcp", address)
	if err != nil {
		return nil, errors.Join(err, table.Release())
	}

	ctx, stop := context.WithCancel(context.Background())
	s := &server{listener: l, stop: stop, table: table}
	s.serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			s.serving.Go(func() {
				defer c.Close() // That revokes its window.
				if err := s.serve(ctx, c); !errors.Is(err, io.EOF) && ctx.Err() == nil {
					log.Print(err)
				}
			})
		}
	})
	return s, nil
}

// serve sends the client a handle to the table, and then takes its stores. The
// header of each is the key, and the body is the value.
func (s *server) serve(ctx context.Context, c *conn.MessageConn) error {
	view := s.table.Slice(0, slots*slotSize) // The window takes this over, and the table stays ours.
	w, err := c.Expose(ctx, view, conn.MayGet)
	if err != nil {
		return errors.Join(err, view.Release())
	}
	handle, _ := w.Handle().MarshalBinary() // It never fails.
	if err := c.Send(ctx, handle); err != nil {
		return err
	}

	var key []byte
	value := make([]byte, maxEntry)
	for {
		n, err := c.ReceiveFunc(ctx, func(header []byte, _ int) []byte {
			key = append(key[:0], header...)
			return value
		})
		if err != nil {
			return err
		}
		if len(key)+n > maxEntry {
			return errTooLarge
		}
		table := s.table.Bytes()
		s.mu.Lock()
		encode(table[offsetOf(key, len(table)):][:slotSize], key, value[:n])
		s.mu.Unlock()
		if err := c.Send(ctx); err != nil { // An empty message says that it is stored.
			return err
		}
	}
}

func (s *server) Addr() string { return s.listener.Addr().String() }

func (s *server) Close() error {
	s.stop()
	err := s.listener.Close()
	s.serving.Wait()
	return errors.Join(err, s.table.Release())
}
