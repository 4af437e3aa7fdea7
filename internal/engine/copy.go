package engine

import (
	"errors"
	"io"

	"github.com/verbline/verbline/internal/stream"
)

// CopyTo writes the stream to w until it ends, and passes on what has reached
// the heap without copying it. It returns the error of each side apart.
func (b *Bytes) CopyTo(w io.Writer) (total int64, readErr, writeErr error) {
	for readErr == nil && writeErr == nil {
		var c *stream.Chunk
		var p []byte
		c, p, readErr = b.readChunk()
		if len(p) > 0 {
			var n int
			n, writeErr = w.Write(p)
			if n < len(p) && writeErr == nil {
				writeErr = io.ErrShortWrite
			}
			total += int64(n)
		}
		c.Release()
	}
	if errors.Is(readErr, io.EOF) {
		readErr = nil
	}
	return total, readErr, writeErr
}

// readChunk takes the lock. It returns the next bytes and the chunk they are in.
func (b *Bytes) readChunk() (*stream.Chunk, []byte, error) {
	b.e.mu.Lock()
	defer b.e.unlock()
	if b.reader.Reading() {
		b.awaitTurnToRead()
	}
	if b.readError() == nil {
		if c, p := b.reader.TakeChunk(); c != nil {
			return c, p, nil
		}
	}
	c := stream.NewChunk(stream.LargeChunk)
	n, err := b.read(c.Data[:stream.LargeChunk])
	return c, c.Data[:n], err
}

// CopyFrom writes what it reads from r until that ends, and takes long reads
// into the outbox without copying them. It returns the error of each side apart.
func (b *Bytes) CopyFrom(r io.Reader) (total int64, readErr, writeErr error) {
	for readErr == nil && writeErr == nil {
		c := stream.NewChunk(stream.LargeChunk)
		var n int
		n, readErr = r.Read(c.Data[:stream.LargeChunk])
		c.Data = c.Data[:n]
		n, writeErr = b.writeChunk(c)
		total += int64(n)
	}
	if readErr == io.EOF {
		readErr = nil
	}
	return total, readErr, writeErr
}

// writeChunk takes the locks, and takes over c.
func (b *Bytes) writeChunk(c *stream.Chunk) (int, error) {
	b.writing.Lock()
	defer b.writing.Unlock()
	e := b.e
	e.mu.Lock()
	defer e.unlock()

	n := len(c.Data)
	if !e.durable && n >= stream.LargeChunk/2 && n <= min(e.stream.Out.Room(), e.cfg.EagerLimit) && b.writeError() == nil {
		e.stream.Out.AppendChunk(c)
		e.transmitAndPoll()
		return n, nil
	}
	defer c.Release()
	if n == 0 {
		return 0, nil
	}
	return b.write([][]byte{c.Data})
}
