package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// The movers of a visit share its connection, and each has a part of the slot.
const (
	movers   = 3
	partSize = slotSize / movers
)

// A Tally counts the batches of a visit.
type Tally struct {
	Whole     int64 // Whole counts those that succeeded.
	Cancelled int64 // Cancelled counts those whose context ended first.
	Striped   int64 // Striped counts the whole ones that could be striped, and had several rails.
}

// Visit makes random batches on the [Store] at the other end of c, from several
// goroutines, and cancels some. Meanwhile both ends send messages. It checks every byte,
// and closes c, which must be of t.
func Visit(ctx context.Context, t *conn.Transport, c *conn.MessageConn, seed uint64, limits Limits) (Tally, error) {
	tally, err := visit(ctx, t, c, seed, limits)
	return tally, endVisit(c, seed, "visitor", err)
}

func visit(ctx context.Context, t *conn.Transport, c *conn.MessageConn, seed uint64, limits Limits) (tally Tally, err error) {
	store, slot, err := receiveWelcome(ctx, c, limits)
	if err != nil {
		return tally, err
	}
	model := make([]byte, slotSize)
	var all [movers]mover
	jobs := mailJobs(t, c, seed, 0, limits)
	for i := range all {
		all[i] = mover{
			conn: c, limits: limits, rand: rand.New(rand.NewPCG(seed, uint64(i))), fresh: testbed.NewStream(int(seed) + i),
			store: store, offset: slot + i*partSize, model: model[i*partSize:][:partSize],
		}
		jobs = append(jobs, func(ctx context.Context) error { return all[i].run(ctx, t) })
	}
	err = together(ctx, jobs...)
	for _, m := range all {
		tally.Whole += m.Whole
		tally.Cancelled += m.Cancelled
		tally.Striped += m.Striped
	}
	if err != nil {
		return tally, err
	}
	return tally, leave(ctx, c, crc32.ChecksumIEEE(model), limits)
}

// leave sends the slot's checksum as the last message, and waits for the host to close.
func leave(ctx context.Context, c *conn.MessageConn, sum uint32, limits Limits) error {
	ctx, cancel := context.WithTimeout(ctx, limits.Stall)
	defer cancel()
	if err := expectEnd(ctx, c); err != nil {
		return err
	}
	if err := c.Send(ctx, binary.BigEndian.AppendUint32(nil, sum)); err != nil {
		return err
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	select {
	case <-c.Done():
	case <-ctx.Done():
		return fmt.Errorf("waiting for the host to close: %w", ctx.Err())
	}
	if err := c.Err(); !errors.Is(err, io.EOF) {
		return fmt.Errorf("no clean close: %w", err)
	}
	return nil
}

func receiveWelcome(ctx context.Context, c *conn.MessageConn, limits Limits) (store conn.Handle, slot int, err error) {
	ctx, cancel := context.WithTimeout(ctx, limits.Stall)
	defer cancel()
	welcome := make([]byte, 64)
	n, err := c.ReceiveInto(ctx, welcome)
	if err == nil {
		err = store.UnmarshalBinary(welcome[min(4, n):n])
	}
	return store, int(binary.BigEndian.Uint32(welcome)), err
}

type job func(context.Context) error

// together runs the jobs at once. The first error ends the others, and is the result.
func together(ctx context.Context, jobs ...job) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	results := make(chan error)
	for _, run := range jobs {
		go func() { results <- run(ctx) }()
	}
	for range jobs {
		if err := <-results; err != nil {
			fail(err)
		}
	}
	return context.Cause(ctx)
}

// A mover makes one batch after another.
type mover struct {
	Tally
	conn   *conn.MessageConn
	limits Limits
	rand   *rand.Rand
	fresh  *testbed.Stream
	store  conn.Handle
	offset int    // Its part of the store begins here.
	model  []byte // This is what that part must hold.
	local  conn.Buffer
	took   time.Duration // The last whole batch took this long.
	bulk   bool          // The batch under way can be striped.
}

func (m *mover) run(ctx context.Context, t *conn.Transport) (err error) {
	m.local, err = t.Alloc(partSize)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.local.Release()) }()
	if m.rand.IntN(3) == 0 {
		if err := t.Pin(ctx, m.local); err != nil {
			return err
		}
	}
	batches := 2 + m.rand.IntN(10) + m.limits.Bulk
	for i := range batches {
		m.bulk = m.rand.IntN(batches) < m.limits.Bulk
		if m.rand.IntN(8) == 0 {
			time.Sleep(Size(m.rand, m.limits.Pause))
		}
		step := m.put
		if m.rand.IntN(2) == 0 {
			step = m.get
		}
		if err := step(ctx, i > 0 && m.rand.IntN(3) == 0); err != nil {
			return err
		}
	}
	if err := m.readBack(ctx); err != nil {
		return err
	}
	return sameBytes("the part that was written", m.local.Bytes(), m.model)
}

// tiles returns a batch that moves the whole buffer in shuffled pieces, none of which overlap.
func (m *mover) tiles(from, length int) []conn.Segment {
	count := 1 << m.rand.IntN(7)
	size, start := partSize/count, from+m.rand.IntN(length-partSize+1)
	segments := make([]conn.Segment, count)
	for i, place := range m.rand.Perm(count) {
		segments[i] = conn.Segment{Local: i * size, Remote: start + place*size, Size: size}
	}
	return segments
}

// segments returns a batch for the given bytes of the store. Unless it is bulk, its segments
// overlap freely, some are empty, and many follow on from the one before.
func (m *mover) segments(from, length int) []conn.Segment {
	if m.bulk {
		return m.tiles(from, length)
	}
	segments := make([]conn.Segment, Size(m.rand, min(m.limits.Bytes>>8+1, 1000)))
	most := min(m.limits.Bytes/len(segments), partSize)
	s := conn.Segment{Remote: from}
	for i := range segments {
		s = conn.Segment{Local: s.Local + s.Size, Remote: s.Remote + s.Size, Size: m.rand.IntN(most + 1)}
		if m.rand.IntN(2) == 0 || s.Local+s.Size > partSize || s.Remote+s.Size > from+length {
			s.Local, s.Remote = m.rand.IntN(partSize-s.Size+1), from+m.rand.IntN(length-s.Size+1)
		}
		segments[i] = s
	}
	return segments
}

// refill gives the local buffer new bytes, and returns a copy of them.
func (m *mover) refill() []byte {
	_, _ = m.fresh.Read(m.local.Bytes())
	return bytes.Clone(m.local.Bytes())
}

type batchCall func(context.Context, conn.Handle, conn.Buffer, []conn.Segment) error

// attempt makes a batch. A hurried one gets less time than the last took, so that it is
// often cancelled half way, which is not an error.
func (m *mover) attempt(ctx context.Context, call batchCall, segments []conn.Segment, hurried bool) (cancelled bool, err error) {
	wait := m.limits.Stall
	if hurried {
		wait = time.Duration(m.rand.Int64N(int64(m.took) + 1))
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	began := time.Now()
	err = call(ctx, m.store, m.local, segments)
	switch {
	case err == nil:
		m.Whole++
		m.took = time.Since(began)
		if m.bulk && len(m.conn.Info().Rails) > 1 {
			m.Striped++
		}
	case hurried && errors.Is(err, context.DeadlineExceeded):
		m.Cancelled++
		return true, nil
	}
	return false, err
}

func (m *mover) get(ctx context.Context, hurried bool) error {
	segments, want := m.segments(0, fixedSize), m.refill()
	cancelled, err := m.attempt(ctx, m.conn.GetBatch, segments, hurried)
	if err != nil {
		return err
	}
	if cancelled {
		return m.checkLeftAlone(ctx)
	}
	for _, s := range segments {
		copy(want[s.Local:][:s.Size], fixedBytes()[s.Remote:])
	}
	return sameBytes("a GetBatch", m.local.Bytes(), want)
}

// checkLeftAlone gives a cancelled GetBatch a round trip in which to touch its buffer.
func (m *mover) checkLeftAlone(ctx context.Context) error {
	want := m.refill()
	ctx, cancel := context.WithTimeout(ctx, m.limits.Stall)
	defer cancel()
	if err := m.conn.Get(ctx, m.store, 0, make([]byte, 1)); err != nil {
		return err
	}
	return sameBytes("the buffer of a cancelled GetBatch", m.local.Bytes(), want)
}

func (m *mover) put(ctx context.Context, hurried bool) error {
	segments, source := m.segments(m.offset, partSize), m.refill()
	cancelled, err := m.attempt(ctx, m.conn.PutBatch, segments, hurried)
	if err != nil {
		return err
	}
	if !cancelled {
		for _, s := range segments {
			copy(m.model[s.Remote-m.offset:][:s.Size], source[s.Local:])
		}
		return nil
	}

	// Each byte may be old, or any segment's. None may come from the buffer as it is now.
	if err := m.readBack(ctx); err != nil {
		return err
	}
	got := m.local.Bytes()
	for _, s := range segments {
		at := s.Remote - m.offset
		for i, b := range source[s.Local:][:s.Size] {
			if got[at+i] == b {
				m.model[at+i] = b
			}
		}
	}
	return sameBytes("the part after a cancelled PutBatch", got, m.model)
}

// readBack reads the mover's part into the local buffer.
func (m *mover) readBack(ctx context.Context) error {
	_, _ = m.fresh.Read(m.local.Bytes())
	_, err := m.attempt(ctx, m.conn.GetBatch, []conn.Segment{{Remote: m.offset, Size: partSize}}, false)
	return err
}

// sameBytes compares two slices of one length.
func sameBytes(what string, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	first, end := 0, len(got)
	for got[first] == want[first] {
		first++
	}
	for got[end-1] == want[end-1] {
		end--
	}
	return fmt.Errorf("wrong data in %s, from offset %d to %d of %d", what, first, end, len(got))
}
