package stream

// An Inbox takes bytes as they arrive. They go straight to a caller that is waiting
// for them, and otherwise to the heap, so that pinned memory does not wait long for
// the application. The zero value is empty.
type Inbox struct {
	// Room is what is left of a waiting caller's slice. It is empty while any bytes
	// are stored.
	Room []byte

	stored chunkList
	taken  int // This many bytes of the first stored chunk have been taken.
}

// Hand gives a waiting caller what it has room for, and returns the count.
func (in *Inbox) Hand(p []byte) int {
	n := copy(in.Room, p)
	in.Room = in.Room[n:]
	return n
}

// Store keeps p on the heap.
func (in *Inbox) Store(p []byte) {
	for len(p) > 0 {
		if last := in.stored.tail; last == nil || last.full() {
			in.stored.push(NewChunk(len(p)))
		}
		p = p[in.stored.tail.Fill(p):]
	}
}

// Take moves stored bytes to p, and returns the count.
func (in *Inbox) Take(p []byte) (n int) {
	for c := in.stored.head; c != nil && n < len(p); c = in.stored.head {
		k := copy(p[n:], c.Data[in.taken:])
		n += k
		in.advance(k)
	}
	return n
}

// Discard drops the next n stored bytes.
func (in *Inbox) Discard(n int) {
	for n > 0 && in.stored.head != nil {
		k := min(n, len(in.stored.head.Data)-in.taken)
		in.advance(k)
		n -= k
	}
}

// Clear drops all stored bytes.
func (in *Inbox) Clear() { in.stored, in.taken = chunkList{}, 0 }

func (in *Inbox) advance(n int) {
	in.taken += n
	if in.taken == len(in.stored.head.Data) {
		in.stored.pop().Release()
		in.taken = 0
	}
}
