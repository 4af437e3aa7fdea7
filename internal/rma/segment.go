package rma

import (
	"fmt"
	"math"

	"github.com/verbline/verbline/internal/buffer"
)

// A Segment is Size bytes at one offset in the local memory, and at another in the window.
type Segment struct{ Local, Remote, Size int }

// Batch makes r a batch of segments, in the Operand or the Result that r has already.
// It looks at each of them, so call it without the engine's lock.
func (r *Request) Batch(segments []Segment) {
	var signs int
	var localEnd, remoteEnd, total uint
	for i := range segments {
		local, remote, size := segments[i].Local, segments[i].Remote, segments[i].Size
		localEnd, remoteEnd = max(localEnd, uint(local+size)), max(remoteEnd, uint(remote+size))
		signs |= local | remote | size
		total += uint(size)
	}
	r.batch, r.segments, r.reach, r.Size = true, segments, uint64(remoteEnd), int(min(total, math.MaxInt))
	if signs < 0 || localEnd > uint(len(r.local())) || remoteEnd > math.MaxInt {
		r.reach = math.MaxUint64
	}
}

// checkSegments returns why a window of the given size refuses a batch, or nil.
func (r *Request) checkSegments(windowSize uint64) error {
	window := int(min(windowSize, math.MaxInt))
	if r.reach <= uint64(window) {
		return nil
	}
	for i, s := range r.segments {
		switch {
		case !within(s.Local, s.Size, len(r.local())):
			return &segmentError{i, s.Local, s.Size, "local buffer", len(r.local())}
		case !within(s.Remote, s.Size, window):
			return &segmentError{i, s.Remote, s.Size, "window", window}
		}
	}
	return nil
}

func within(offset, size, length int) bool { return offset >= 0 && size >= 0 && size <= length-offset }

// A segmentError names the first segment of a batch that is out of bounds.
type segmentError struct {
	index, offset, size int
	memory              string
	length              int
}

func (e *segmentError) Error() string {
	return fmt.Sprintf("segment %d is out of bounds: %d bytes at offset %d, in a %s of %d", e.index, e.size, e.offset, e.memory, e.length)
}

func (e *segmentError) Unwrap() error { return ErrOutOfBounds }

// A position is a byte among an operation's segments, or their end. It never rests
// at the end of a segment, or in an empty one.
type position struct{ segment, offset int }

// segments are the bytes that an operation moves, in order.
type segments []Segment

// advance returns the position that lies n bytes after at.
func (ss segments) advance(at position, n int) position {
	at.offset += n
	for at.segment < len(ss) && at.offset >= ss[at.segment].Size {
		at.offset -= ss[at.segment].Size
		at.segment++
	}
	return at
}

// rest returns what is left of the segment at a position.
func (ss segments) rest(at position) Segment {
	s := ss[at.segment]
	return Segment{s.Local + at.offset, s.Remote + at.offset, s.Size - at.offset}
}

// merged returns up to most bytes from at on, as far as they are contiguous at both ends.
func (ss segments) merged(at position, most int) Segment {
	run := ss.rest(at)
	for _, s := range ss[at.segment+1:] {
		if run.Size >= most || s.Size > 0 && (s.Local != run.Local+run.Size || s.Remote != run.Remote+run.Size) {
			break
		}
		run.Size += s.Size
	}
	run.Size = min(run.Size, most)
	return run
}

// scatter copies p to local, as the bytes from at on.
func (ss segments) scatter(local []byte, at position, p []byte) {
	for ; len(p) > 0; at = (position{segment: at.segment + 1}) {
		s := ss.rest(at)
		p = p[copy(local[s.Local:][:s.Size], p):]
	}
}

// gather fills runs with up to room bytes from at on, merging neighbours, and stops at a
// byte that has no key. It returns the runs that it has filled, their size and their end.
func (ss segments) gather(runs []buffer.Run, room int, at position, keys *windowKeys) ([]buffer.Run, int, position) {
	count, left := 0, room
	if at.offset == 0 {
		whole := ss[at.segment:min(len(ss), at.segment+len(runs))]
		if len(keys.first) == 1 {
			count, left = copyWholeInSpan(runs, whole, left, keys.first[0], 1<<(keys.shift&63))
		} else {
			count, left = copyWhole(runs, whole, left, keys)
		}
		at.segment += count
	}
	var in span
	for at.segment < len(ss) && left > 0 && (count < len(runs) || ss.continues(at, &runs[count-1])) {
		s := ss.rest(at)
		if s.Size == 0 {
			at.segment++
			continue
		}
		if !in.has(s.Remote) {
			in = keys.spanAt(s.Remote)
			if !in.keyed {
				break
			}
		}
		n, place := min(s.Size, left, in.to-s.Remote), in.place.Plus(s.Remote-in.from)
		if count > 0 && s.Remote != in.from && follows(&runs[count-1], s.Local, place) {
			runs[count-1].Size += n
		} else if count < len(runs) {
			runs[count] = buffer.Run{Local: s.Local, Size: n, Remote: place}
			count++
		} else {
			break
		}
		left -= n
		if n == s.Size {
			at = position{segment: at.segment + 1}
		} else {
			at.offset += n
		}
	}
	return runs[:count], room - left, ss.advance(at, 0)
}

// copyWhole is gather for the usual segments, which each make one run as they are. It stops
// at any other, and returns how many it has taken and the room that they leave.
func copyWhole(runs []buffer.Run, ss segments, room int, keys *windowKeys) (count, left int) {
	runs = runs[:len(ss)]
	places, shift := keys.first, keys.shift&63
	lastOffset, end := uint64(1)<<shift-1, -1
	for i := range ss {
		s := &ss[i]
		index, offset := uint64(s.Remote)>>shift, uint64(s.Remote)&lastOffset
		if s.Remote == end || uint(s.Size-1) >= uint(room) || index >= uint64(len(places)) || offset+uint64(s.Size-1) > lastOffset {
			return i, room
		}
		r, place := &runs[i], &places[index]
		r.Local, r.Size, r.Remote.Addr, r.Remote.Key = s.Local, s.Size, place.Addr+offset, place.Key
		room, end = room-s.Size, s.Remote+s.Size
	}
	return len(ss), room
}

// copyWholeInSpan is copyWhole for a window with one key, which most have.
//
//go:noinline
func copyWholeInSpan(runs []buffer.Run, ss segments, room int, place buffer.Remote, spanSize uint64) (count, left int) {
	runs = runs[:len(ss)]
	end := -1
	for i := range ss {
		s, r := &ss[i], &runs[i]
		remote, size := s.Remote, s.Size
		if remote == end || uint(size-1) >= uint(room) {
			return i, room
		}
		end = remote + size
		if uint64(end) > spanSize {
			return i, room
		}
		r.Local, r.Size, r.Remote.Addr, r.Remote.Key = s.Local, size, place.Addr+uint64(remote), place.Key
		room -= size
	}
	return len(ss), room
}

// continues reports whether the bytes at a position could be merged into run.
func (ss segments) continues(at position, run *buffer.Run) bool {
	s := &ss[at.segment]
	return s.Size == 0 || s.Local+at.offset == run.Local+run.Size
}

// follows reports whether the bytes at local and at place come straight after run.
func follows(run *buffer.Run, local int, place buffer.Remote) bool {
	return local == run.Local+run.Size && place == run.Remote.Plus(run.Size)
}
