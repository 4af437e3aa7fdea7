package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/verbline/verbline/internal/wire"
)

// A status begins a side's first segment. Only that side writes it. The peer loads its first
// line after every frame, so the count that changes often is two cache lines away.
type status struct {
	nap    atomic.Uint64 // It is 0 while the side is awake, and new for each time that it sleeps.
	awaits atomic.Uint64 // Unless it is 0, the side is waiting for the peer's consumed to reach it.
	spins  atomic.Uint64 // It is 1 if the side has spun since it last slept, and is only a hint.
	_      [104]byte

	consumed atomic.Uint64 // The side has finished with this many bytes of the peer's rings.
	_        [120]byte
}

const statusSize = int(unsafe.Sizeof(status{}))

func statusOf(first segment) *status { return (*status)(unsafe.Pointer(&first.bytes[0])) }

const (
	// A frame begins on a cache line, and its payload follows its header there.
	line       = 64
	headerSize = int(unsafe.Sizeof(header{}))

	// maxPayload lets the reader copy one frame of a long write while the writer copies the next.
	maxPayload = 32<<10 - headerSize

	// Up to wholePayload, a write is never split, as it would not be on loopback TCP.
	wholePayload = 2 << 10

	// A reader updates its status after this many bytes. It is far less than half a ring,
	// which is what a writer waits for.
	publishEvery = 2 << 10
)

// A header begins a frame.
type header struct {
	head   uint64 // The frame exists once this has the frame's number.
	report uint64 // The low halves of the acknowledgement and of the limit.
}

// A kind is the type of a frame. Only a data frame has payload and a report.
type kind uint8

const (
	data   kind = iota + 1
	wrap        // The next frame is at the start of this ring.
	grow        // It is at the start of the large ring whose file is in the socket.
	shrink      // It is at the start of the small ring.
)

// A head has the frame's number in its low half, then 16 bits of length, the kind and the flags.
type head uint64

func newHead(number uint32, k kind, length int, flags wire.Flags) head {
	return head(number) | head(length)<<32 | head(k)<<48 | head(flags)<<56
}

func (h head) number() uint32    { return uint32(h) }
func (h head) length() int       { return int(uint16(h >> 32)) }
func (h head) kind() kind        { return kind(h >> 48) }
func (h head) flags() wire.Flags { return wire.Flags(h >> 56) }

// frameSize returns how much of a ring a frame takes.
func frameSize(payload int) int { return (headerSize + payload + line - 1) &^ (line - 1) }

// A cursor is the place of the next frame in one direction.
type cursor struct {
	ring   []byte
	at     int
	number uint32
	passed uint64 // This counts the bytes of all rings that lie behind it.

	first, large segment
}

func newCursor(first segment) cursor {
	return cursor{ring: first.bytes[statusSize:], number: 1, first: first}
}

func (c *cursor) header() *header { return (*header)(unsafe.Pointer(&c.ring[c.at])) }

func (c *cursor) head() head { return head(atomic.LoadUint64(&c.header().head)) }

func (c *cursor) payload(n int) []byte { return c.ring[c.at+headerSize:][:n:n] }

func (c *cursor) toEnd() int { return len(c.ring) - c.at }

// advance passes a frame that takes size bytes.
func (c *cursor) advance(size int) {
	c.number++
	c.passed += uint64(size)
	c.at += size
	if c.at == len(c.ring) {
		c.at = 0
	}
}

// enter passes a frame that leads to the start of another ring.
func (c *cursor) enter(ring []byte) {
	c.advance(line)
	c.ring, c.at = ring, 0
}

func (c *cursor) small() []byte { return c.first.bytes[statusSize:] }

func (c *cursor) free() {
	c.ring = nil
	c.first.free()
	c.large.free()
}
