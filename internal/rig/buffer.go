package rig

import (
	"bytes"
	"errors"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// MayAll is every right to a window.
const MayAll = conn.MayGet | conn.MayPut | conn.MayUpdate

// Alloc returns a buffer that holds the start of a stream, and is the caller's.
func (r *MessageRig) Alloc(p *Party, seed, n int) conn.Buffer {
	b, err := p.Alloc(n)
	require.NoError(r, err)
	_, _ = testbed.NewStream(seed).Read(b.Bytes())
	return b
}

// Kept is Alloc for a buffer that is released when the test ends.
func (r *MessageRig) Kept(p *Party, seed, n int) conn.Buffer {
	b := r.Alloc(p, seed, n)
	r.Cleanup(func() { assert.NoError(r, b.Release()) })
	return b
}

// Whole returns another reference to all of b, for a call that takes its buffer over.
func Whole(b conn.Buffer) conn.Buffer { return b.Slice(0, len(b.Bytes())) }

// Numbers views a buffer as the numbers that atomic operations work on.
func Numbers[T conn.Number](b conn.Buffer) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(&b.Bytes()[0])), len(b.Bytes())/8)
}

// Transfer sends all of source into sink, and leaves both with the caller.
func (r *MessageRig) Transfer(from, to *conn.MessageConn, source, sink conn.Buffer) error {
	sent := Start(func() error {
		whole := Whole(source)
		if err := from.SendBuffer(r.Ctx, nil, whole); err != nil {
			return errors.Join(err, whole.Release())
		}
		return nil
	})
	body, err := to.ReceiveBuffer(r.Ctx, func([]byte, int) conn.Buffer { return Whole(sink) })
	if err == nil && !bytes.Equal(source.Bytes(), body.Bytes()) {
		err = errors.New("wrong data")
	}
	return errors.Join(err, body.Release(), sent())
}

// Expose opens n zero bytes of the server's, and returns them and their handle as
// the client would decode it.
func (r *MessageRig) Expose(c *conn.MessageConn, n int, rights conn.Rights) (conn.Buffer, conn.Handle) {
	memory := r.Kept(r.Server, 0, n)
	clear(memory.Bytes())
	_, handle := r.Open(c, memory, rights)
	return memory, handle
}

// Open exposes memory, and returns the window and its handle as the peer
// would decode it.
func (r *MessageRig) Open(c *conn.MessageConn, memory conn.Buffer, rights conn.Rights) (*conn.Window, conn.Handle) {
	w, err := c.Expose(r.Ctx, Whole(memory), rights)
	require.NoError(r, err)
	encoded, err := w.Handle().MarshalBinary()
	require.NoError(r, err)
	var handle conn.Handle
	require.NoError(r, handle.UnmarshalBinary(encoded))
	require.Equal(r, len(memory.Bytes()), handle.Size())
	require.Equal(r, rights, handle.Rights())
	return w, handle
}
