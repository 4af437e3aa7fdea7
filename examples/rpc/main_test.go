package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

const calls = "echo: hello\na slow call timed out: true\nthe record came back: true\n"

func output(t *testing.T, mode, device string) string {
	t.Setenv("VERBLINE_MODE", mode)
	t.Setenv("VERBLINE_DEVICE", device)
	defer conn.Default().Close() // The next one reads the variables again.
	var out strings.Builder
	require.NoError(t, run(&out))
	assert.Zero(t, conn.Default().Stats().Buffers)
	return out.String()
}

func TestExample(t *testing.T) {
	assert.Regexp(t, "^"+calls+"over TCP: .*the mode is TCPOnly\n$", output(t, "tcp", ""))
}

func TestDeviceExample(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		assert.Equal(t, calls+device+" moved 524288 bytes by itself\n", output(t, "rdma", device))
	})
}

// connect returns a client and a server with size bytes each.
func connect(r *rig.Rig, size int) (*client, *server) {
	s, err := listen(r.Server.Transport, "127.0.0.1:0", size)
	require.NoError(r, err)
	c, err := dial(r.Context(), r.Client.Transport, s.Addr(), size)
	require.NoError(r, err)
	require.Equal(r, r.Want == rig.RDMA, c.conn.Info().RDMA)
	r.Cleanup(func() {
		_, _ = c.Close(), s.Close() // The test may have closed either.
		assert.Zero(r, r.Client.Stats().Buffers+r.Server.Stats().Buffers)
	})
	return c, s
}

func onEachMedium(t *testing.T, test func(*testing.T, *client, *server)) {
	for name, medium := range map[string]rig.Medium{"mlx5": rig.Simulated(simdev.MLX5()), "TCP": rig.TCPOnly} {
		t.Run(name, func(t *testing.T) {
			c, s := connect(medium(t, conn.Config{}), 4<<20)
			test(t, c, s)
		})
	}
}

func TestEachCallerGetsItsOwnReply(t *testing.T) {
	onEachMedium(t, func(t *testing.T, c *client, _ *server) {
		const callers, size = 16, 128 << 10
		require.NoError(t, rig.InParallel(callers, callers, func(i int) error {
			ctx, own := t.Context(), extent{memory: i * size, volume: (callers - i) * size, size: size}
			memory := c.Memory()[own.memory:][:size]
			copy(memory, testbed.Bytes(i, size))
			reply, err := c.Echo(ctx, memory[:100])
			err = errors.Join(err, rig.CheckBytes(reply, i, 100), c.Write(ctx, own))
			clear(memory)
			err = errors.Join(err, c.Read(ctx, own), rig.CheckBytes(memory, i, size))
			clear(memory)
			return errors.Join(err, c.ReadInReply(ctx, own), rig.CheckBytes(memory, i, size))
		}))
	})
}

func TestBadRequestFailsAlone(t *testing.T) {
	onEachMedium(t, func(t *testing.T, c *client, _ *server) {
		ctx := t.Context()
		_, err := c.Echo(ctx, make([]byte, 1<<20))
		assert.ErrorContains(t, err, errTooLarge.Error())
		_, err = c.call(ctx, 99, nil, nil)
		assert.ErrorContains(t, err, "no method 99")
		_, err = c.call(ctx, read, []byte{1}, nil)
		assert.ErrorContains(t, err, errMalformed.Error())
		for _, e := range []extent{{volume: 4 << 20, size: 1}, {memory: -1, size: 1}, {size: -1}} {
			for _, err := range []error{c.Read(ctx, e), c.Write(ctx, e), c.ReadInReply(ctx, e)} {
				assert.ErrorContains(t, err, "bounds", "%+v", e)
			}
		}
		assert.NoError(t, c.Sleep(ctx, 0))
	})
}

func TestReadThatTimesOutLeavesTheMemoryAlone(t *testing.T) {
	onEachMedium(t, func(t *testing.T, c *client, s *server) {
		all := extent{size: len(c.Memory())}
		copy(s.volume.Bytes(), testbed.Bytes(1, all.size))
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, c.Read(ctx, slices.Repeat([]extent{all}, maxRequest/extentSize)...), context.DeadlineExceeded)
		clear(c.Memory())

		require.NoError(t, c.Write(t.Context(), all)) // This comes after anything that was still on its way.
		assert.False(t, slices.ContainsFunc(c.Memory(), func(b byte) bool { return b != 0 }))
	})
}

func TestCallsEndWithTheirConnection(t *testing.T) {
	onEachMedium(t, func(t *testing.T, c *client, s *server) {
		slept := rig.Start(func() error { return c.Sleep(t.Context(), time.Hour) })
		require.NoError(t, c.Sleep(t.Context(), time.Millisecond))
		require.NoError(t, s.Close())
		assert.Error(t, slept())
	})
}

// BenchmarkDeviceSmallCalls has 64 callers make small calls, beside four that read 8 MiB at a
// time. An operation is one such read.
func BenchmarkDeviceSmallCalls(b *testing.B) {
	const callers, readers, size = 64, 4, 8 << 20
	for _, device := range testbed.Devices(b) {
		for _, bulk := range []struct {
			name string
			read func(*client, context.Context, extent) error
		}{
			{"alone", func(*client, context.Context, extent) error { time.Sleep(time.Second); return nil }},
			{"beside replies", (*client).ReadInReply},
			{"beside batches", func(c *client, ctx context.Context, e extent) error { return c.Read(ctx, e) }},
		} {
			b.Run(fmt.Sprintf("%s/%s", device, bulk.name), func(b *testing.B) {
				c, _ := connect(rig.OnDevice(b, device, rig.Strict), readers*size)
				readAll := func(count int) error {
					return rig.InParallel(readers, readers, func(i int) (err error) {
						for n := i; n < count && err == nil; n += readers {
							err = bulk.read(c, b.Context(), extent{memory: i * size, volume: i * size, size: size})
						}
						return err
					})
				}
				require.NoError(b, readAll(readers)) // Registrations settle.
				b.ResetTimer()
				times := timeSmallCalls(b, c, callers, func() { require.NoError(b, readAll(b.N)) })
				b.ReportMetric(times[len(times)/2].Seconds()*1e3, "median-ms")
				b.ReportMetric(times[len(times)*99/100].Seconds()*1e3, "p99-ms")
			})
		}
	}
}

// timeSmallCalls makes calls for as long as beside runs, and returns their times in order.
func timeSmallCalls(b *testing.B, c *client, callers int, beside func()) (times []time.Duration) {
	var mu sync.Mutex
	var over atomic.Bool
	called := rig.Start(func() error {
		return rig.InParallel(callers, callers, func(int) (err error) {
			for more := true; more && err == nil; more = !over.Load() {
				began := time.Now()
				_, err = c.Echo(b.Context(), make([]byte, 64))
				mu.Lock()
				times = append(times, time.Since(began))
				mu.Unlock()
			}
			return err
		})
	})
	beside()
	over.Store(true)
	require.NoError(b, called())
	slices.Sort(times)
	return times
}
