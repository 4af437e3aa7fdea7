package stream

import (
	"sync"

	"github.com/verbline/verbline/internal/buffer"
)

// Chunks on the heap come in two sizes, so that a connection with one short
// message in flight holds little.
const (
	smallChunk = 2 << 10

	// LargeChunk is the most that a chunk on the heap holds.
	LargeChunk = 32 << 10
)

// Pinned is memory of a link's, from which it sends without another copy.
type Pinned interface {
	Bytes() []byte
	Release()
}

// A Chunk is a run of the stream's bytes. It lies on the heap, in a link's pinned memory, or
// in a buffer of the application's.
type Chunk struct {
	Data []byte

	next  *Chunk
	start uint64 // In an outbox, this is the offset of Data[0].
	refs  int    // Its queue holds one, and so does each request that reads it.
	home  *sync.Pool

	pinned Pinned
	part   buffer.Part
	place  buffer.Remote
	placed bool // The peer has named a place for the part.
}

// Each pool holds chunks with memory of one size. Bare chunks have none of their own.
var smallChunks, largeChunks, bareChunks sync.Pool

func takeChunk(home *sync.Pool, size int) *Chunk {
	c, _ := home.Get().(*Chunk)
	if c == nil {
		c = &Chunk{Data: make([]byte, 0, size), home: home}
	}
	c.refs = 1
	return c
}

// NewChunk returns an empty chunk on the heap, with room for n bytes or for
// [LargeChunk], whichever is less.
func NewChunk(n int) *Chunk {
	if n <= smallChunk {
		return takeChunk(&smallChunks, smallChunk)
	}
	return takeChunk(&largeChunks, LargeChunk)
}

// A Route is the best way for a chunk's bytes to cross a link. Any link may copy
// them instead.
type Route uint8

const (
	// Eager bytes go as the payload of frames.
	Eager Route = iota

	// Rendezvous bytes lie in the link's own [Pinned] memory.
	Rendezvous

	// Direct bytes lie in the application's buffer, and have a place in the peer's.
	Direct
)

// Route returns the chunk's route.
func (c *Chunk) Route() Route {
	switch {
	case c.pinned != nil:
		return Rendezvous
	case c.placed:
		return Direct
	}
	return Eager
}

// Pinned returns the memory of a chunk that goes by rendezvous.
func (c *Chunk) Pinned() Pinned { return c.pinned }

// Place returns the buffer of a direct chunk, and where its first byte goes.
func (c *Chunk) Place() (buffer.Part, buffer.Remote) { return c.part, c.place }

// Unplace makes the rest of a direct chunk go as payload.
func (c *Chunk) Unplace() { c.placed = false }

func (c *Chunk) end() uint64 { return c.start + uint64(len(c.Data)) }

func (c *Chunk) full() bool { return len(c.Data) == cap(c.Data) }

// Fill appends as much of p as fits, and returns how much that was.
func (c *Chunk) Fill(p []byte) int {
	n := copy(c.Data[len(c.Data):cap(c.Data)], p)
	c.Data = c.Data[:len(c.Data)+n]
	return n
}

// Retain adds a reference, for a caller that has one already.
func (c *Chunk) Retain() { c.refs++ }

// Release drops a reference. The last one gives the memory back.
func (c *Chunk) Release() {
	c.refs--
	if c.refs > 0 {
		return
	}
	c.next, c.Data = nil, c.Data[:0]
	if c.pinned != nil {
		c.pinned.Release()
		c.pinned, c.Data = nil, nil
	} else if c.part.Valid() {
		c.part.Release()
		c.part, c.placed, c.Data = buffer.Part{}, false, nil
	}
	if c.home != nil {
		c.home.Put(c)
	}
}

// A chunkList is a list of chunks, oldest first.
type chunkList struct{ head, tail *Chunk }

func (l *chunkList) push(c *Chunk) {
	if l.tail == nil {
		l.head = c
	} else {
		l.tail.next = c
	}
	l.tail = c
}

func (l *chunkList) pop() *Chunk {
	c := l.head
	l.head, c.next = c.next, nil
	if l.head == nil {
		l.tail = nil
	}
	return c
}
