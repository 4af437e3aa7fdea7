package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

// maxCalls bounds the calls that one client has running. Further requests wait in the
// connection's quota, and then hold up the client.
const maxCalls = 256

// A server keeps a volume of bytes. As on a disk, calls that overlap are not ordered.
type server struct {
	listener *conn.MessageListener
	stop     context.CancelFunc
	serving  sync.WaitGroup
	volume   conn.Buffer
}

func listen(t *conn.Transport, address string, size int) (*server, error) {
	volume, err := t.Alloc(size)
	if err != nil {
		return nil, err
	}
	l, err := t.ListenMessages("tcp", address)
	if err != nil {
		return nil, errors.Join(err, volume.Release())
	}

	ctx, stop := context.WithCancel(context.Background())
	s := &server{listener: l, stop: stop, volume: volume}
	s.serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			s.serving.Go(func() {
				defer c.Close()
				session := &session{conn: c, volume: volume}
				if err := session.serve(ctx); !errors.Is(err, io.EOF) && ctx.Err() == nil {
					log.Print(err)
				}
			})
		}
	})
	return s, nil
}

func (s *server) Addr() string { return s.listener.Addr().String() }

func (s *server) Close() error {
	s.stop()
	err := s.listener.Close()
	s.serving.Wait()
	return errors.Join(err, s.volume.Release())
}

// A session is the server's side of one connection.
type session struct {
	conn   *conn.MessageConn
	volume conn.Buffer
	memory conn.Handle // This is the client's.
}

// serve runs each request on a goroutine of its own. After the client's CloseWrite the calls
// under way are finished, but once the connection has ended they are cancelled.
func (s *session) serve(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		<-s.conn.Done()
		cancel()
	}()

	body := make([]byte, maxRequest)
	n, err := s.conn.ReceiveInto(ctx, body)
	if err == nil {
		err = s.memory.UnmarshalBinary(body[:n])
	}
	var calls sync.WaitGroup
	running := make(chan struct{}, maxCalls)
	for err == nil {
		var request header
		request, n, err = s.receive(ctx, body)
		if errors.Is(err, errTooLarge) {
			err = s.reply(ctx, request, nil, err)
		} else if err == nil {
			arguments := append([]byte(nil), body[:n]...)
			running <- struct{}{}
			calls.Go(func() {
				s.handle(ctx, request, arguments)
				<-running
			})
		}
	}
	if !errors.Is(err, io.EOF) {
		cancel()
	}
	calls.Wait()
	return err
}

// receive returns the next request. One that is too large is dropped, so that the next can follow.
func (s *session) receive(ctx context.Context, body []byte) (request header, n int, err error) {
	var room [headerSize]byte
	encoded, n, err := s.conn.ReceiveWithHeader(ctx, room[:], body)
	var short *conn.ShortBufferError
	if errors.As(err, &short) {
		err = s.conn.Discard(ctx)
	}
	if err == nil {
		request, err = decodeHeader(encoded)
	}
	if err == nil && short != nil {
		err = errTooLarge
	}
	return request, n, err
}

// handle replies even after the deadline, since that tells the client that its memory is free.
func (s *session) handle(ctx context.Context, request header, arguments []byte) {
	callCtx := ctx
	if request.timeout != 0 {
		var cancel context.CancelFunc
		callCtx, cancel = context.WithTimeout(ctx, request.timeout)
		defer cancel()
	}
	var result []byte
	var err error
	switch request.kind {
	case echo:
		result = arguments
	case sleep:
		err = pause(callCtx, arguments)
	case read:
		err = s.move(callCtx, s.conn.PutBatch, arguments)
	case write:
		err = s.move(callCtx, s.conn.GetBatch, arguments)
	case readInReply:
		if err = s.replyWithExtent(callCtx, request, arguments); err == nil {
			return
		}
	default:
		err = fmt.Errorf("there is no method %d", request.kind)
	}
	_ = s.reply(ctx, request, result, err) // If the connection has ended, serve says so.
}

func (s *session) reply(ctx context.Context, request header, result []byte, err error) error {
	reply := header{id: request.id, kind: succeeded}
	if errors.Is(err, context.DeadlineExceeded) {
		reply.kind = timedOut
	} else if err != nil {
		reply.kind, result = failed, []byte(err.Error())
	}
	return s.conn.SendWithHeader(ctx, reply.encode(), result)
}

func pause(ctx context.Context, arguments []byte) error {
	if len(arguments) != 8 {
		return errMalformed
	}
	select {
	case <-time.After(time.Duration(binary.LittleEndian.Uint64(arguments))):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A batchCall is GetBatch or PutBatch.
type batchCall func(context.Context, conn.Handle, conn.Buffer, []conn.Segment) error

// move leaves it to the batch to check the client's numbers.
func (s *session) move(ctx context.Context, batch batchCall, arguments []byte) error {
	extents, err := decodeExtents(arguments)
	if err != nil {
		return err
	}
	segments := make([]conn.Segment, len(extents))
	for i, e := range extents {
		segments[i] = conn.Segment{Local: e.volume, Remote: e.memory, Size: e.size}
	}
	err = batch(ctx, s.memory, s.volume, segments)
	if errors.Is(err, conn.ErrUnknownOutcome) {
		// What a cancelled PutBatch had sent may still land, and must do so before the reply.
		// An operation comes after it, which a message does not. Only the connection's end can stop this one.
		err = errors.Join(err, s.conn.Get(context.WithoutCancel(ctx), s.memory, 0, make([]byte, 1)))
	}
	return err
}

func (s *session) replyWithExtent(ctx context.Context, request header, arguments []byte) error {
	extents, err := decodeExtents(arguments)
	if err != nil || len(extents) != 1 {
		return errMalformed
	}
	e := extents[0]
	if e.volume < 0 || e.size < 0 || e.size > len(s.volume.Bytes())-e.volume {
		return conn.ErrOutOfBounds
	}
	body := s.volume.Slice(e.volume, e.volume+e.size)
	if err := s.conn.SendBuffer(ctx, header{id: request.id, kind: succeeded}.encode(), body); err != nil {
		return errors.Join(err, body.Release())
	}
	return nil
}
