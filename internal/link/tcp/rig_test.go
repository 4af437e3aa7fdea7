package tcp

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// A socket never blocks. Reading past what was written gives io.EOF.
type socket struct {
	net.Conn
	in, out  *bytes.Buffer
	failure  error // If it is set, every read and write fails with it.
	closed   bool
	deadline time.Time // This is for reads.
}

func (s *socket) Read(p []byte) (int, error) {
	if s.failure != nil {
		return 0, s.failure
	}
	return s.in.Read(p)
}

func (s *socket) Write(p []byte) (int, error) {
	if s.failure != nil {
		return 0, s.failure
	}
	return s.out.Write(p)
}

func (s *socket) Close() error {
	s.closed = true
	return nil
}

func (s *socket) SetReadDeadline(deadline time.Time) error {
	s.deadline = deadline
	return nil
}

// An end is a link and its stream. The test does the work of the engine's goroutines.
type end struct {
	*Link
	t       *testing.T
	socket  *socket
	stream  *stream.Stream
	bytes   *stream.Reader
	records *Reader
	peer    *end
}

func newPair(t *testing.T) (a, b *end) {
	newEnd := func(in, out *bytes.Buffer) *end {
		work := new(due.Set)
		s := stream.New(stream.MaxWindow, stream.MaxWindow, work)
		e := &end{t: t, socket: &socket{in: in, out: out}, stream: s, bytes: stream.NewReader(s)}
		e.Link = New(e.socket, &link.Conn{Stream: s, Due: work, Counters: new(link.Counters)}, nil)
		e.Role, e.records = Carrying, e.NewReader()
		return e
	}
	var ab, ba bytes.Buffer
	a, b = newEnd(&ba, &ab), newEnd(&ab, &ba)
	a.peer, b.peer = b, a
	return a, b
}

// writeBatch writes one batch, and reports whether there was anything to put in it.
func (e *end) writeBatch() bool {
	b := NewBatch()
	defer b.Release()
	if !e.Fill(b) {
		return false
	}
	e.Written(b, e.Write(b))
	return true
}

// A record is what the peer read.
type record struct {
	wire.Record
	body string
}

// send writes one batch, and returns its records once the peer has processed them.
func (e *end) send() (sent []record) {
	e.t.Helper()
	e.writeBatch()
	for e.socket.out.Len()+e.peer.records.in.Buffered() > 0 {
		r, body, err := e.peer.records.Next()
		require.NoError(e.t, err)
		require.NoError(e.t, e.peer.Process(&r, body))
		sent = append(sent, record{r, string(body)})
	}
	return sent
}

func types(records []record) (all []wire.Type) {
	for _, r := range records {
		all = append(all, r.Type)
	}
	return all
}

func (e *end) write(s string) { e.stream.Out.Append([]byte(s), false) }

func (e *end) read(n int) string {
	p := make([]byte, n)
	e.bytes.Begin(p)
	defer e.bytes.End()
	return string(p[:n-e.bytes.Room()])
}

func (e *end) takeDue() due.Work { return e.conn.Due.Take(^due.Work(0)) }

// wantsWriter reports whether Transmit asks for the engine's writer.
func (e *end) wantsWriter() bool {
	e.takeDue()
	e.Transmit()
	return e.takeDue() == due.WriteSocket
}
