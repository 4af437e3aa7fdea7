package tcp

import (
	"bufio"
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// readAhead gets a short record in one system call, and is little enough for
// every idle connection to hold.
const readAhead = 256

// A MalformedError is a header that no record has.
type MalformedError struct{ error }

// A Reader reads records from the socket, without the lock. It never waits for the
// application, because the byte window bounds what can arrive.
type Reader struct {
	in     *bufio.Reader
	header [wire.RecordSize]byte
	body   *stream.Chunk
}

// NewReader returns the socket's only Reader.
func (l *Link) NewReader() *Reader { return NewReader(l.socket) }

// NewReader returns a Reader of the records that come by another way than the socket.
func NewReader(in io.Reader) *Reader { return &Reader{in: bufio.NewReaderSize(in, readAhead)} }

// Next waits for a record. Its body lasts until the next call. Any error is the
// last: a [MalformedError], or the bare cause of the socket's end.
func (r *Reader) Next() (record wire.Record, body []byte, err error) {
	if r.body != nil {
		r.body.Release()
		r.body = nil
	}
	if _, err := io.ReadFull(r.in, r.header[:]); err != nil {
		return record, nil, socketEnd(err)
	}
	if err := record.Parse(&r.header); err != nil {
		return record, nil, MalformedError{err}
	}
	if record.Length == 0 {
		return record, nil, nil
	}
	r.body = stream.NewChunk(int(record.Length))
	body = r.body.Data[:record.Length]
	if _, err := io.ReadFull(r.in, body); err != nil {
		return record, nil, socketEnd(err)
	}
	return record, body, nil
}

func socketEnd(err error) error {
	if op := new(net.OpError); errors.As(err, &op) {
		err = op.Err
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return syscall.ECONNRESET // Only a Fin ends a stream cleanly.
	}
	return err
}
