package conn

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"runtime"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/wire"
)

// Rights say what a peer may do with a [Window]. They can be combined with |.
type Rights uint8

// The rights.
const (
	MayGet    Rights = 1 // MayGet allows Get.
	MayPut    Rights = 2 // MayPut allows Put.
	MayUpdate Rights = 4 // MayUpdate allows FetchAdd, CompareAndSwap, Accumulate and GetAccumulate.
)

const allRights = MayGet | MayPut | MayUpdate

// A Window is memory that is open to the peer of one connection. The application
// that exposed it takes no part in what the peer does there, but must keep hold of the
// Window or its connection.
type Window struct {
	c      *MessageConn
	handle Handle
}

// Expose opens b to c's peer, and takes it over unless it fails. To go on using the
// memory, pass a [Buffer.Slice] of it. With [MayUpdate] it must start at a multiple
// of 8 bytes. After an error, [Buffer.Wait] says when the device has let go of it.
func (c *MessageConn) Expose(ctx context.Context, b Buffer, rights Rights) (*Window, error) {
	if err := c.checkCall(ctx); err != nil {
		return nil, c.opError("expose", err)
	}
	w := &Window{c: c, handle: Handle{size: len(b.Bytes()), rights: rights}}
	err := b.passTo(rights&^MayGet != 0, func(part buffer.Part) (err error) {
		switch {
		case rights == 0 || rights&^allRights != 0:
			return fmt.Errorf("%#x are not rights: use MayGet, MayPut and MayUpdate", uint8(rights))
		case rights&MayUpdate != 0 && uintptr(unsafe.Pointer(unsafe.SliceData(part.Bytes)))%8 != 0:
			return fmt.Errorf("the buffer is %w", ErrMisaligned)
		}
		w.handle.id, err = c.s.engine.Messages.Expose(ctx, part, wire.Rights(rights))
		return err
	})
	if err != nil {
		return nil, c.opError("expose", err)
	}
	return w, nil
}

// Handle returns what the peer needs to use the window. Send it in a message.
func (w *Window) Handle() Handle {
	if w == nil {
		return Handle{}
	}
	return w.handle
}

// OnDevice reports whether the device serves the peer's Puts and Gets now. If not, this
// end's library does, by copying: on TCP and shared memory, and while the memory cannot be pinned.
// The window moves to the device by itself once it can; see [Transport.Pin].
func (w *Window) OnDevice() bool {
	if w == nil || w.c == nil {
		return false
	}
	defer runtime.KeepAlive(w)
	return w.c.s.engine.Messages.OnDevice(w.handle.id)
}

// Revoke closes the window, after the operations that the peer has already started.
// Once it returns, the peer can neither see nor change the memory.
//
// Revoke fails only if ctx ends first, and the memory is closed even then. But an
// operation that finds the window gone may cost the connection its RDMA link. Under
// [Config.ShareKeys] it may take effect instead, while another window has the same key.
func (w *Window) Revoke(ctx context.Context) error {
	if w == nil || w.c == nil {
		return &net.OpError{Op: "revoke", Net: "tcp", Err: errZeroWindow}
	}
	if ctx == nil {
		return w.c.opError("revoke", errNilContext)
	}
	err := w.c.s.engine.Messages.Revoke(ctx, w.handle.id)
	return w.c.opError("revoke", err)
}

// A Handle names a [Window] to the peer that it was exposed to. It holds no key, and
// is of no use on any other connection.
type Handle struct {
	id     uint64
	size   int
	rights Rights
}

// Size returns the window's length in bytes.
func (h Handle) Size() int { return h.size }

// Rights returns what the window allows.
func (h Handle) Rights() Rights { return h.rights }

const (
	handleVersion = 1
	handleSize    = 18
)

// AppendBinary appends the handle's encoding, of 18 bytes, to b. It never fails.
func (h Handle) AppendBinary(b []byte) ([]byte, error) {
	b = binary.LittleEndian.AppendUint64(append(b, handleVersion, byte(h.rights)), h.id)
	return binary.LittleEndian.AppendUint64(b, uint64(h.size)), nil
}

// MarshalBinary returns the handle's encoding. It never fails.
func (h Handle) MarshalBinary() ([]byte, error) { return h.AppendBinary(make([]byte, 0, handleSize)) }

// UnmarshalBinary decodes what MarshalBinary returned.
func (h *Handle) UnmarshalBinary(b []byte) error {
	if h == nil {
		return errNilHandle
	}
	if len(b) != handleSize || b[0] != handleVersion || binary.LittleEndian.Uint64(b[10:]) > math.MaxInt {
		return fmt.Errorf("verbline: these %d bytes are not a window's handle", len(b))
	}
	*h = Handle{rights: Rights(b[1]), id: binary.LittleEndian.Uint64(b[2:]), size: int(binary.LittleEndian.Uint64(b[10:]))}
	return nil
}
