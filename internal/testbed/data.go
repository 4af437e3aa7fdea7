package testbed

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
)

// period is prime, so no whole number of buffers that is lost or repeated lines
// the stream up again.
const period = 1048583

var table = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // Never fails.
	return b
})

// A Stream is an endless run of bytes that its seed decides. One end reads it to
// have something to send, and the other writes to it what arrived.
type Stream struct {
	at     int
	Offset int64
}

// NewStream returns a stream at offset 0.
func NewStream(seed int) *Stream { return &Stream{at: int(uint32(seed) * 2654435761 % period)} }

func (s *Stream) next(most int) []byte {
	b := table()[s.at:min(s.at+most, period)]
	s.at = (s.at + len(b)) % period
	s.Offset += int64(len(b))
	return b
}

// Read fills p.
func (s *Stream) Read(p []byte) (int, error) {
	for n := 0; n < len(p); {
		n += copy(p[n:], s.next(len(p)-n))
	}
	return len(p), nil
}

// Write fails unless p is what comes next.
func (s *Stream) Write(p []byte) (n int, err error) {
	for n < len(p) {
		want := s.next(len(p) - n)
		if !bytes.Equal(want, p[n:n+len(want)]) {
			return n, damage(p[n:n+len(want)], want, s.Offset-int64(len(want)))
		}
		n += len(want)
	}
	return n, nil
}

// ErrDamaged is the cause when a [Stream] is given other bytes than come next.
var ErrDamaged = errors.New("wrong data")

// damage says which bytes are wrong, and what they look like.
func damage(got, want []byte, offset int64) error {
	first, end := 0, len(got)
	for got[first] == want[first] {
		first++
	}
	for got[end-1] == want[end-1] {
		end--
	}
	sample := got[first:min(first+16, len(got))]
	origin := "is from no stream"
	if at := bytes.Index(table(), sample); at >= 0 {
		// want is a slice of the table, so its capacity tells its place there.
		origin = fmt.Sprintf("belongs %+d bytes along", at-(period-cap(want))-first)
	}
	return fmt.Errorf("%w from offset %d to %d, of %d bytes at %d: %x %s",
		ErrDamaged, offset+int64(first), offset+int64(end), len(got), offset, sample, origin)
}

// Bytes returns the first n bytes of a stream.
func Bytes(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = NewStream(seed).Read(b)
	return b
}

// Send writes the first n bytes of a stream to w, in writes of the given size.
func Send(w io.Writer, seed, n, size int) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(NewStream(seed), int64(n)), make([]byte, size))
	return err
}

// Expect reads n bytes from r, and fails unless they are the first of a stream.
func Expect(r io.Reader, seed, n int) error {
	got, err := io.CopyN(NewStream(seed), r, int64(n))
	if err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", got, n, err)
	}
	return nil
}
