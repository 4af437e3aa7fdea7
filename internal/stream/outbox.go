package stream

import (
	"slices"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
)

// A PinnedSource is a link that sends large writes best from memory of its own.
type PinnedSource interface {
	// WantsPinned reports whether large writes should go to such memory now.
	WantsPinned() bool

	// TakePinned returns some, or nil if there is none to be had.
	TakePinned() Pinned
}

// A Sink is a link that never needs bytes a second time, so they may pass the outbox by.
type Sink interface {
	// Reserve returns room for the payload of a frame, up to n bytes. If it has none, it marks
	// [due.WakeWriter] once it has.
	Reserve(n int) []byte

	// Commit sends that frame, whose n bytes are in place and count as sent.
	Commit(n int)

	// Transmit sends what it can of the outbox's own bytes.
	Transmit()
}

// leastToSink is the shortest piece of a message that is worth a frame of its own.
const leastToSink = 4 << 10

// ShortEnd bounds the end of a long write that is copied before the chunk ahead of it is
// sent. That delays the chunk a little, and spares the end a frame and the peer a wake-up.
const ShortEnd = 32 << 10

// An Outbox keeps what was written until the peer has acknowledged it, so that it
// can be sent again on another link.
type Outbox struct {
	// Coming is what the write under way has yet to append. A link sizes its staging by it.
	// While it is not 0, CanSendAtOnce is false, so a short Write cannot overtake that one.
	Coming int

	// PinnedSource is the link in use, if that has such memory.
	PinnedSource PinnedSource

	// Sink is the connection's link, if that is one.
	Sink Sink

	window *eager.Window
	due    *due.Set
	chunks chunkList
	cursor *Chunk // It is no later than the chunk with the first unsent byte.

	pinnedChunks int // This counts the chunks that lie in a link's memory.
	partBytes    int // This counts the bytes that lie in the application's buffers.
}

// Written returns the offset up to which bytes have been appended.
func (o *Outbox) Written() uint64 { return o.window.Written() }

// Sent returns the offset up to which bytes have been given to a link.
func (o *Outbox) Sent() uint64 { return o.window.Sent() }

// Acked returns the offset up to which the peer's library holds the bytes.
func (o *Outbox) Acked() uint64 { return o.window.Acked() }

// Unsent returns how many bytes a link may take now.
func (o *Outbox) Unsent() int { return o.window.Unsent() }

// Unacked returns how many bytes the outbox must keep.
func (o *Outbox) Unacked() uint64 { return o.window.Written() - o.window.Acked() }

// PeerWindow returns how far the peer lets the stream go beyond what it has acknowledged.
func (o *Outbox) PeerWindow() uint64 { return o.window.Limit() - o.window.Acked() }

// UnackedCopies is Unacked without the bytes that lie in the application's buffers.
func (o *Outbox) UnackedCopies() int { return int(o.Unacked()) - o.partBytes }

// Room returns how many more bytes a Write may append.
func (o *Outbox) Room() int {
	return int(min(o.window.Limit(), o.window.Acked()+MaxWindow) - o.window.Written())
}

// Write copies what there is room for of p into one chunk, and returns the count.
// After 0 the writer should wait for [due.WakeWriter].
func (o *Outbox) Write(p []byte, large bool) int {
	p = p[:min(len(p), o.Room())]
	if o.Sink != nil && len(p) > 0 && o.Sent() == o.Written() {
		return o.sinkFrame(p)
	}
	pinned := len(p) > 0 && large && o.openPinned()
	// The pinned chunks that are out come back in a round trip, which beats going eagerly.
	awaitPinned := large && !pinned && o.pinnedChunks > 0 && o.wantsPinned()
	if len(p) > 0 && !awaitPinned {
		return o.copyIn(p, pinned)
	}
	if o.window.Written() < o.window.Limit() {
		o.AskAck() // The reader is not what holds the stream up, so only this can help.
	}
	o.due.Mark(due.Tick)
	return 0
}

// Append copies all of p, whatever the room. Its caller has bounds of its own.
func (o *Outbox) Append(p []byte, large bool) {
	if o.Sink != nil && len(p) >= leastToSink {
		p = o.sink(p)
	}
	for len(p) > 0 {
		p = p[o.copyIn(p, large && o.openPinned()):]
	}
}

// sink gives the Sink what it has room for, and returns the rest.
func (o *Outbox) sink(p []byte) []byte {
	o.Sink.Transmit()
	for taken := 1; taken > 0 && len(p) > 0 && o.Sent() == o.Written() && o.Room() > 0; p = p[taken:] {
		taken = o.sinkFrame(p[:min(len(p), o.Room())])
	}
	return p
}

// sinkFrame does the copying itself, since a slice that crossed the interface would escape to the heap.
func (o *Outbox) sinkFrame(p []byte) int {
	n := copy(o.Sink.Reserve(len(p)), p)
	if n > 0 {
		o.Sunk(n)
		o.Sink.Commit(n)
	}
	return n
}

// Sunk counts n bytes as written and sent, which the Sink has taken. All before them must have been sent.
func (o *Outbox) Sunk(n int) {
	if o.chunks.head != nil {
		o.drop(o.window.Sent()) // Chunks must have no gap between them.
	}
	o.window.Write(n)
	o.window.Send(n)
}

// AppendChunk takes over c, which is on the heap.
func (o *Outbox) AppendChunk(c *Chunk) {
	o.add(c, o.window.Written())
	o.window.Write(len(c.Data))
	o.due.Mark(due.Transmit)
}

// AppendPart appends the application's buffer without copying it, and retains it
// until it is acknowledged. If placed is true, it may be written straight to place.
func (o *Outbox) AppendPart(part buffer.Part, place buffer.Remote, placed bool) {
	c := takeChunk(&bareChunks, 0)
	c.Data, c.part, c.place, c.placed = part.Bytes, part.Retain(), place, placed
	o.AppendChunk(c)
}

// CanSendAtOnce reports whether a Write of n bytes has room, and nothing before it
// that is waiting to be sent.
func (o *Outbox) CanSendAtOnce(n int) bool {
	return o.Coming == 0 && o.window.Sent() == o.window.Written() && n <= o.Room()
}

// AppendSent keeps a copy of a short write that a link sends at once.
func (o *Outbox) AppendSent(p []byte) {
	c := o.chunks.tail
	if c == nil || cap(c.Data)-len(c.Data) < len(p) || c.pinned != nil {
		c = NewChunk(len(p))
		o.add(c, o.window.Written())
	}
	c.Fill(p)
	o.window.Write(len(p))
	o.window.Send(len(p))
}

// AskAck asks the peer to acknowledge all that has been appended, without delay.
func (o *Outbox) AskAck() {
	o.window.AskAck()
	o.due.Mark(due.Transmit)
}

func (o *Outbox) wantsPinned() bool { return o.PinnedSource != nil && o.PinnedSource.WantsPinned() }

// openPinned tries to end the outbox in a pinned chunk that has room.
func (o *Outbox) openPinned() bool {
	if !o.wantsPinned() {
		return false
	}
	if o.endsWithRoom(true) {
		return true
	}
	memory := o.PinnedSource.TakePinned()
	if memory == nil {
		return false
	}
	c := takeChunk(&bareChunks, 0)
	c.pinned, c.Data = memory, memory.Bytes()[:0]
	o.add(c, o.window.Written())
	return true
}

// endsWithRoom reports whether the last chunk has room, and is of the given kind.
func (o *Outbox) endsWithRoom(pinned bool) bool {
	last := o.chunks.tail
	return last != nil && !last.full() && (last.pinned != nil) == pinned
}

// copyIn fills the pinned chunk that is open, or else a chunk on the heap.
func (o *Outbox) copyIn(p []byte, pinned bool) int {
	if !pinned && !o.endsWithRoom(false) {
		o.add(NewChunk(len(p)), o.window.Written())
	}
	n := o.chunks.tail.Fill(p)
	o.window.Write(n)
	o.due.Mark(due.Transmit)
	return n
}

// add appends c, whose first byte is at offset.
func (o *Outbox) add(c *Chunk, offset uint64) {
	c.start = offset
	o.chunks.push(c)
	if o.cursor == nil {
		o.cursor = c
	}
	if c.pinned != nil {
		o.pinnedChunks++
	}
	o.partBytes += len(c.part.Bytes)
}

// Next returns the chunk that holds the first unsent byte, and that byte's index.
func (o *Outbox) Next() (c *Chunk, from int) {
	offset := o.window.Sent()
	for offset >= o.cursor.end() {
		o.cursor = o.cursor.next
	}
	return o.cursor, int(offset - o.cursor.start)
}

// NextPlaced returns the first byte from offset on that is unsent and has a place: its chunk,
// its index in that, and its offset. If there is none, c is nil.
func (o *Outbox) NextPlaced(offset uint64) (c *Chunk, from int, at uint64) {
	offset = max(offset, o.window.Sent())
	if offset >= o.window.Written() {
		return nil, 0, offset
	}
	for c = o.cursor; c != nil; c = c.next {
		if c.placed && c.end() > offset {
			at = max(offset, c.start)
			return c, int(at - c.start), at
		}
	}
	return nil, 0, o.window.Written()
}

// Run counts the unsent bytes, up to most, that have the same route as the first.
func (o *Outbox) Run(most int) int {
	most = min(most, o.Unsent())
	c, _ := o.Next()
	offset := o.window.Sent()
	for int(c.end()-offset) < most && c.next != nil && c.next.Route() == c.Route() {
		c = c.next
	}
	return min(int(c.end()-offset), most)
}

// Send fills payload with the next unsent bytes, which then count as sent.
func (o *Outbox) Send(payload []byte) {
	c, from := o.Next()
	n := copy(payload, c.Data[from:])
	for n < len(payload) {
		c = c.next
		n += copy(payload[n:], c.Data)
	}
	o.window.Send(n)
}

// SentFromChunk counts n bytes as sent, which a link reads from their chunk itself.
func (o *Outbox) SentFromChunk(n int) { o.window.Send(n) }

// acknowledged frees the chunks up to offset, of which oldest is one.
func (o *Outbox) acknowledged(oldest *Chunk, offset uint64) {
	if oldest.next != nil || oldest.home != &smallChunks {
		o.drop(offset)
		return
	}
	// A pingpong would free this chunk only to take it again. The next tick frees it.
	oldest.start, oldest.Data = offset, oldest.Data[:0]
}

// drop frees the chunks that end at or before offset.
func (o *Outbox) drop(offset uint64) {
	for c := o.chunks.head; c != nil && c.end() <= offset; c = o.chunks.head {
		if o.cursor == c {
			o.cursor = c.next
		}
		if c.pinned != nil {
			o.pinnedChunks--
		}
		o.partBytes -= len(c.part.Bytes)
		o.chunks.pop().Release()
	}
}

// Rewind prepares to send again from offset, which is what the peer had received
// when a link ended. An error means that the offset cannot be true.
func (o *Outbox) Rewind(offset uint64) error {
	if err := o.window.Rewind(offset); err != nil {
		return err
	}
	o.drop(offset)
	o.cursor = o.chunks.head
	o.due.Mark(due.Transmit | due.WakeWriter | due.WakeAckWaiters)
	return nil
}

// HoldsPinned reports whether any bytes lie in a link's memory.
func (o *Outbox) HoldsPinned() bool { return o.pinnedChunks > 0 }

// MoveToHeap moves the bytes that lie in a link's memory to the heap.
func (o *Outbox) MoveToHeap() {
	old := o.chunks
	o.chunks, o.cursor, o.pinnedChunks, o.partBytes = chunkList{}, nil, 0, 0
	for old.head != nil {
		c := old.pop()
		if c.pinned == nil {
			o.add(c, c.start)
			continue
		}
		o.add(&Chunk{Data: slices.Clone(c.Data), refs: 1}, c.start)
		c.Release()
	}
	o.due.Mark(due.Transmit | due.WakeWriter)
}

// LinkEnded forgets all that held only on the link that has ended: its memory, and
// the places that its peer had named.
func (o *Outbox) LinkEnded() {
	o.PinnedSource = nil
	o.MoveToHeap()
	for c := o.chunks.head; c != nil; c = c.next {
		c.Unplace()
	}
}
