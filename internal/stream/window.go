package stream

import "sync/atomic"

const (
	// InitialWindow is how much a peer may write before anything is read.
	InitialWindow = 256 << 10

	// MaxWindow fills 100 Gb/s at a round trip of over 100 µs. It also bounds
	// what is kept unacknowledged, whatever byte window the peer offers.
	MaxWindow = 2 << 20

	// maxGrowth bounds what all the process's byte windows together grow by.
	maxGrowth = 256 << 20
)

// growth is what the process's byte windows have grown by.
var growth atomic.Int64

// growWindow doubles the byte window, within both bounds.
func (s *Stream) growWindow() {
	by := s.window.Size()
	if by >= MaxWindow || s.End.Ended() {
		return
	}
	if growth.Add(int64(by)) > maxGrowth {
		growth.Add(-int64(by))
		return
	}
	s.window.Grow(by)
	s.grown += by
}

// Widen makes the byte window at least size. It is for a consumer that keeps nothing in it.
func (s *Stream) Widen(size int) { s.window.Grow(max(size-s.window.Size(), 0)) }

func (s *Stream) returnGrowth() { growth.Add(-int64(s.grown)) }
