package shm

import (
	"encoding/binary"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testbed"
)

func carry(t *testing.T, from, to *end, n, size int) {
	sent := make(chan error, 1)
	go func() { sent <- testbed.Send(from.Bytes, n, n, size) }()
	require.NoError(t, errors.Join(testbed.Expect(to.Bytes, n, n), <-sent))
}

func TestALargeRingComesAndGoes(t *testing.T) {
	a, b := newEnds(t)
	idle := Used()
	for range 2 {
		carry(t, a, b, 1000, 100)
		require.Equal(t, idle, Used())
		carry(t, a, b, 2<<20, 70001)
		require.Equal(t, idle+largeSize, Used())
		testbed.Eventually(t, "the large ring is given up", func() bool { return Used() == idle })
	}
	carry(t, a, b, 1000, 100)
}

func TestTheSmallRingCarriesEverythingAtTheLimit(t *testing.T) {
	largeSegments.used.Add(largeLimit)
	t.Cleanup(func() { largeSegments.used.Add(-largeLimit) })
	a, b := newEnds(t)
	idle := Used()
	for _, size := range []int{1, 47, 49, wholePayload, wholePayload + 1, 5000, firstSize, 1 << 20} {
		carry(t, a, b, min(1000*size, 1<<20), size)
	}
	assert.Equal(t, idle, Used())
	a.mu.Lock()
	defer a.mu.Unlock()
	require.NotEmpty(t, a.degraded)
	assert.ErrorIs(t, a.degraded[0], ErrShortage)
}

func TestNoLinkIsMadeAtTheLimit(t *testing.T) {
	host, err := Invite()
	require.NoError(t, err)
	defer host.Close()
	firstSegments.used.Add(firstLimit)
	defer firstSegments.used.Add(-firstLimit)
	_, err = Visit(host.Name, host.Token)
	assert.ErrorIs(t, err, ErrShortage)
}

func TestOldPayloadNeverPassesForAFrame(t *testing.T) {
	a, b := newEnds(t)
	// Every line of this write looks like the frame that will begin there in the next lap.
	const lines, ringLines = 32, (firstSize - statusSize) / line
	decoy := make([]byte, lines*line-headerSize)
	for i := 1; i < lines; i++ {
		binary.NativeEndian.PutUint64(decoy[i*line-headerSize:], uint64(newHead(uint32(2+ringLines-lines+i), data, 8, 0)))
	}
	_, err := a.Bytes.Write(decoy)
	require.NoError(t, err)
	_, err = io.ReadFull(b.Bytes, make([]byte, len(decoy)))
	require.NoError(t, err)
	for i, got := 0, make([]byte, 64); i < 2*ringLines; i++ {
		_, err := a.Bytes.Write([]byte{byte(i)})
		require.NoError(t, err)
		n, err := b.Bytes.Read(got)
		require.NoError(t, err)
		require.Equal(t, []byte{byte(i)}, got[:n])
	}
}

func TestAPausedPeerTakesAWholeByteWindow(t *testing.T) {
	r := newRogue(t, false)
	require.NoError(t, r.victim.Bytes.SetWriteDeadline(time.Now().Add(testbed.Patience)))
	require.NoError(t, testbed.Send(r.victim.Bytes, 1, stream.InitialWindow, 1000))
	assert.NoError(t, r.victim.Close())
}

func TestOnlyASleepingPeerIsRungAndOnceForEachNap(t *testing.T) {
	r := newRogue(t, false)
	bellsAfterWrites := func(nap uint64) int {
		r.own.nap.Store(nap)
		require.NoError(t, testbed.Send(r.victim.Bytes, 1, 640, 64))
		p, _, err := r.socket.receive(new(receipt))
		require.NoError(t, err)
		return len(p)
	}
	assert.Equal(t, []int{0, 1, 0, 1, 0}, []int{bellsAfterWrites(0), bellsAfterWrites(1), bellsAfterWrites(1), bellsAfterWrites(2), bellsAfterWrites(0)})
}

func TestMoreNapsThanTheSocketHoldsBytes(t *testing.T) {
	a, b := newEnds(t)
	const rounds = 3000
	go func() { _, _ = io.CopyN(b.Bytes, b.Bytes, rounds) }()
	require.NoError(t, a.Bytes.SetReadDeadline(time.Now().Add(testbed.Patience)))
	for p := make([]byte, 1); a.Stats().Received < rounds; {
		_, err := a.Bytes.Write(p)
		require.NoError(t, err)
		_, err = a.Bytes.Read(p)
		require.NoError(t, err)
	}
}

func TestAReaderWithNoDescriptorLosesNothing(t *testing.T) {
	r := newRogue(t, false)
	large, fd, err := makeSegment(largeSegments)
	require.NoError(t, err)
	defer closeFile(fd)
	r.out.large = large

	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	restore := func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }
	defer restore()
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}))
	require.NoError(t, r.socket.pass([]byte{0}, fd))
	r.moveTo(large.bytes, grow)
	r.send(data, 100, 0, testbed.Bytes(1, 100))

	require.NoError(t, r.victim.Bytes.SetReadDeadline(time.Now().Add(30*time.Millisecond)))
	_, err = r.victim.Bytes.Read(make([]byte, 1))
	require.ErrorContains(t, err, "timeout")
	restore()
	require.NoError(t, r.victim.Bytes.SetReadDeadline(time.Now().Add(testbed.Patience)))
	assert.NoError(t, testbed.Expect(r.victim.Bytes, 1, 100))
}

func TestStrangersDoNotKeepTheDiallerOut(t *testing.T) {
	leavesNothing(t)
	host, err := Invite()
	require.NoError(t, err)
	defer host.Close()
	for range 3 {
		stranger, err := Visit(host.Name, [SecretSize]byte{})
		require.NoError(t, err)
		defer stranger.Close()
		defer func() {
			_, err := stranger.Finish()
			assert.ErrorIs(t, err, errNoToken)
		}()
	}
	guest, err := Visit(host.Name, host.Token)
	require.NoError(t, err)
	defer guest.Close()
	for _, step := range []func() (link.Polled, error){host.Admit, guest.Finish} {
		l, err := step()
		require.NoError(t, err)
		defer l.Discard()
	}
}

func TestAPeerCannotChangeThisSidesMemory(t *testing.T) {
	own, fd, err := makeSegment(firstSegments)
	require.NoError(t, err)
	defer own.free()
	defer closeFile(fd)
	_, mapErr := unix.Mmap(fd, 0, firstSize, unix.PROT_WRITE, unix.MAP_SHARED)
	_, writeErr := unix.Pwrite(fd, []byte{1}, 0)
	for _, err := range []error{mapErr, writeErr, unix.Ftruncate(fd, 0), unix.Ftruncate(fd, 2*firstSize),
		unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, firstSize)} {
		assert.ErrorIs(t, err, unix.EPERM)
	}
}
