package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// A testStore is a server on a rig's server host.
type testStore struct {
	*rig.Rig
	server *server
}

func newTestStore(r *rig.Rig, blocks int) testStore {
	s, err := listen(r.Context(), r.Server.Transport, "127.0.0.1:0", blocks)
	require.NoError(r, err)
	r.Cleanup(func() { require.NoError(r, s.Close()) })
	return testStore{r, s}
}

func storeOnTCP(t *testing.T, blocks int) testStore {
	return newTestStore(rig.TCPOnly(t, conn.Config{}), blocks)
}

func (s testStore) dial() *client {
	c, err := dial(s.Context(), s.Client.Transport, s.server.Addr())
	require.NoError(s, err)
	s.Cleanup(func() { c.Close() })
	require.Equal(s, s.Want != rig.TCP, c.Info().RDMA)
	return c
}

func (s testStore) store(c *client, key string, value []byte) error {
	b, err := s.Client.Alloc(len(value))
	if err != nil {
		return err
	}
	copy(b.Bytes(), value)
	return errors.Join(c.Store(s.Context(), key, b), b.Release())
}

// load takes values of up to four blocks.
func (s testStore) load(c *client, key string) ([]byte, error) {
	b, err := s.Client.Alloc(4 * blockSize)
	if err != nil {
		return nil, err
	}
	n, err := c.Load(s.Context(), key, b)
	return bytes.Clone(b.Bytes()[:n]), errors.Join(err, b.Release())
}

func (s testStore) requireValue(c *client, key string, want []byte) {
	got, err := s.load(c, key)
	require.NoError(s, err, key)
	require.True(s, bytes.Equal(want, got), key)
}

// churn has two goroutines on each client replace, evict and load the same few keys. A
// value's size decides its bytes, so one that mixes two writes is caught.
func (s testStore) churn(clients, rounds int) (moved int64) {
	var all []*client
	for range clients {
		all = append(all, s.dial())
	}
	var stored, loaded atomic.Int64
	require.NoError(s, together(2*clients, func(i int) error {
		c, r := all[i/2], rand.New(rand.NewPCG(1, uint64(i)))
		for range rounds {
			key, size := fmt.Sprint(r.IntN(4*clients)), r.IntN(4*blockSize+1)
			if err := s.store(c, key, testbed.Bytes(size, size)); err != nil {
				return err
			}
			stored.Add(int64(size))
			got, err := s.load(c, key)
			if err != nil && !errors.Is(err, errNotFound) {
				return err
			}
			if err := rig.CheckBytes(got, len(got), len(got)); err != nil {
				return err
			}
			loaded.Add(int64(len(got)))
		}
		return nil
	}))
	require.Positive(s, loaded.Load())
	return stored.Load() + loaded.Load()
}

// requireChurnOnDevice gives the store only the blocks that all callers can lease at once.
func requireChurnOnDevice(r *rig.Rig, clients, rounds int) {
	moved := newTestStore(r, 8*clients).churn(clients, rounds)
	require.Equal(r, moved, r.Client.Stats().Total.OneSided.Bytes)
}

func TestManyClientsOnTCP(t *testing.T) { storeOnTCP(t, 64).churn(8, 30) }

func TestManyClientsOnASimulatedDevice(t *testing.T) {
	requireChurnOnDevice(rig.Simulated(simdev.MLX5())(t, conn.Config{}), 8, 30)
}

func TestDeviceManyClients(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		requireChurnOnDevice(rig.Requiring(device)(t, conn.Config{}), 3, 4)
	})
}

func TestStoreThatCannotBePinnedIsRefused(t *testing.T) {
	r := rig.Simulated(simdev.MLX5())(t, conn.Config{MaxPinned: 8 << 20})
	_, err := listen(t.Context(), r.Server.Transport, "127.0.0.1:0", 1024)
	require.ErrorAs(t, err, new(*rdma.MemoryError))
	require.Zero(t, r.Server.Stats().Buffers)
}

func TestLeastRecentlyUsedValueIsEvicted(t *testing.T) {
	s := storeOnTCP(t, 4)
	c := s.dial()
	values := map[string][]byte{"": nil, "\xff": testbed.Bytes(1, blockSize), "\xfe": testbed.Bytes(2, blockSize+1)}
	for _, key := range []string{"", "\xff", "\xfe"} {
		require.NoError(t, s.store(c, key, values[key]))
	}
	s.requireValue(c, "", nil)
	require.NoError(t, s.store(c, "new", []byte("v")))
	_, err := s.load(c, "\xff")
	require.ErrorIs(t, err, errNotFound)
	s.requireValue(c, "", nil)
	s.requireValue(c, "\xfe", values["\xfe"])
}

func TestRefusalsLoseNothing(t *testing.T) {
	s := storeOnTCP(t, 5)
	c := s.dial()
	require.NoError(t, s.store(c, "k", make([]byte, 5*blockSize)))
	_, err := s.load(c, "k")
	require.ErrorIs(t, err, io.ErrShortBuffer)
	require.NoError(t, s.store(c, "k", []byte("v")), "the short Load kept its lease")

	require.ErrorIs(t, s.store(c, "k", make([]byte, 5*blockSize+1)), errFull)
	require.ErrorIs(t, s.store(c, strings.Repeat("k", maxKey+1), nil), errLongKey)
	_, err = c.ask(t.Context(), request{Action: reserve, Size: math.MaxInt})
	require.ErrorIs(t, err, errFull)
	s.requireValue(c, "k", []byte("v"))

	for range maxLeases {
		_, err = c.ask(t.Context(), request{Action: open, Key: []byte("k")})
		require.NoError(t, err)
	}
	_, err = s.load(c, "k")
	require.ErrorIs(t, err, errBusy)
}

func TestReplacedValueLastsUntilItsReaderFinishes(t *testing.T) {
	s := storeOnTCP(t, 3)
	reader, writer := s.dial(), s.dial()
	require.NoError(t, s.store(writer, "k", []byte("old")))
	lease, err := reader.ask(t.Context(), request{Action: open, Key: []byte("k")})
	require.NoError(t, err)
	for range 4 {
		require.NoError(t, s.store(writer, "k", []byte("new")))
	}
	require.ErrorIs(t, s.store(writer, "large", make([]byte, 3*blockSize)), errFull)

	got := make([]byte, lease.Size)
	require.NoError(t, reader.Get(t.Context(), reader.store, lease.Blocks[0]*blockSize, got))
	require.Equal(t, "old", string(got))
	require.NoError(t, reader.finish(t.Context(), lease))
	require.NoError(t, s.store(writer, "large", make([]byte, 3*blockSize)))
}

func TestClientThatIsCutOffLeavesNoValueAndNoLease(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for name, fail := range map[string]func(c *client, lease reply) error{
		"its context ends": func(c *client, lease reply) error { return c.finish(cancelled, lease) },
		"an unknown lease": func(c *client, _ reply) error { return c.finish(t.Context(), reply{Lease: 99}) },
		"a negative size": func(c *client, _ reply) error {
			_, err := c.ask(t.Context(), request{Action: reserve, Size: -1})
			return err
		},
	} {
		s := storeOnTCP(t, 1)
		leaver, other := s.dial(), s.dial()
		lease, err := leaver.ask(t.Context(), request{Action: reserve, Key: []byte("k"), Size: 1})
		require.NoError(t, err)
		require.Error(t, fail(leaver, lease), name)
		_, err = s.load(other, "k")
		require.ErrorIs(t, err, errNotFound, name)
		testbed.Eventually(t, "the block is free", func() bool { return s.store(other, "next", nil) == nil })
	}
}
