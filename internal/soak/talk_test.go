package soak

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

// A meddler changes the first bytes that its end reads.
type meddler struct {
	*net.TCPConn
	meddle func(p []byte) (int, error)
}

func (m *meddler) Read(p []byte) (int, error) {
	n, err := m.TCPConn.Read(p)
	if meddle := m.meddle; n > 0 && meddle != nil {
		m.meddle = nil
		return meddle(p[:n])
	}
	return n, err
}

// talkOverTCP returns the listener's count and error, and the dialler's error.
func talkOverTCP(t *testing.T, seed uint64, meddle func([]byte) (int, error)) (read int64, err, diallerErr error) {
	limits := Limits{Bytes: 64 << 10, Pause: 100 * time.Microsecond, Stall: time.Minute}
	dialled, accepted := testbed.TCPPair(t)

	done := make(chan error, 1)
	go func() {
		_, err := Talk(dialled, seed, true, limits)
		done <- err
	}()
	read, err = Talk(&meddler{accepted.(*net.TCPConn), meddle}, seed, false, limits)
	return read, err, <-done
}

func TestTalkAsksNoMoreThanTCPGives(t *testing.T) {
	var total int64
	for seed := range uint64(20) {
		read, err, diallerErr := talkOverTCP(t, seed, nil)
		require.NoError(t, errors.Join(err, diallerErr))
		total += read
	}
	require.Greater(t, total, int64(100<<10))
}

func TestTalkNoticesDamage(t *testing.T) {
	seed := uint64(0)
	for p := newPlan(seed, 64<<10); p.ending != halfClose || len(p.turns) == 0 || p.turns[0][0] < 100; p = newPlan(seed, 64<<10) {
		seed++
	}
	_, err, _ := talkOverTCP(t, seed, func(p []byte) (int, error) { p[0]++; return len(p), nil })
	require.ErrorContains(t, err, "wrong data")
	_, err, _ = talkOverTCP(t, seed, func(p []byte) (int, error) { return len(p), io.EOF })
	require.ErrorIs(t, err, io.EOF)
}
