package speed

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// TestSimulatedLinkIsKeptFull is a benchmark in virtual time, which only a test
// can have. Processors take no time there, so it shows the waits for round trips
// and registrations alone. Run it with -v for the figures.
func TestSimulatedLinkIsKeptFull(t *testing.T) {
	for _, profile := range rig.Devices(simdev.MLX5(), simdev.QedrRoCE()) {
		for name, load := range map[string]struct {
			size  int
			start func(*rig.Bubble, int) (send, receive func() error)
		}{
			"32 KiB writes":             {32 * KiB, linkWrites},
			"1 MiB writes":              {MiB, linkWrites},
			"1 MiB messages":            {MiB, linkMessages(false)},
			"1 MiB messages in buffers": {MiB, linkMessages(true)},
		} {
			t.Run(profile.Name+"/"+name, func(t *testing.T) {
				rig.InBubble(t, profile, rig.Strict, func(b *rig.Bubble) {
					send, receive := load.start(b, load.size)
					share, registrations := fillLink(b, link100, load.size, send, receive)
					t.Logf("%.1f%% of the link", 100*share)
					assert.GreaterOrEqual(t, share, 0.8)
					assert.Zero(t, registrations)
				})
			})
		}
	}
}

// TestFastLinkIsKeptFull is the same on a link that holds twice as much.
func TestFastLinkIsKeptFull(t *testing.T) {
	for name, load := range map[string]struct {
		size  int
		start func(*rig.Bubble, int) (send, receive func() error)
		least float64
	}{
		"32 KiB writes":             {32 * KiB, linkWrites, 0.9},
		"1 MiB writes":              {MiB, linkWrites, 0.9},
		"1 MiB messages in buffers": {MiB, linkMessages(true), 0.97},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
				send, receive := load.start(b, load.size)
				share, registrations := fillLink(b, link400, load.size, send, receive)
				t.Logf("%.1f%% of the link", 100*share)
				assert.GreaterOrEqual(t, share, load.least)
				assert.Zero(t, registrations)
			})
		})
	}
}

var (
	link100 = simdev.Link{Latency: 5 * time.Microsecond, BitsPerSecond: 100e9}
	link400 = simdev.Link{Latency: 2500 * time.Nanosecond, BitsPerSecond: 400e9}
)

func fillLink(b *rig.Bubble, link simdev.Link, size int, send, receive func() error) (share float64, registrations int) {
	move := func(bytes int) {
		repeat := func(f func() error) func() error {
			return func() error { return rig.InParallel(bytes/size, 1, func(int) error { return f() }) }
		}
		require.NoError(b, rig.All(repeat(send), repeat(receive)))
	}
	registered := func() int { return b.Client.Sim.Count("Register") + b.Server.Sim.Count("Register") }

	// A registration that sleeps holds a mutex, and whoever waits for that stops the
	// clock. So they are free until the steady state, which must have none.
	b.Fabric.SetLink(link)
	move(32 * MiB) // Each end needs a buffer for every body that can be under way.
	link.RegisterBase, link.RegisterPerByte = 20*time.Microsecond, 0.06
	b.Fabric.SetLink(link)

	const bytes = 16 * MiB
	began, before := time.Now(), registered()
	move(bytes)
	return 8 * bytes / time.Since(began).Seconds() / float64(link.BitsPerSecond), registered() - before
}

func linkWrites(b *rig.Bubble, size int) (send, receive func() error) {
	client, server := b.Connect(b.Client)
	out, in := make([]byte, size), make([]byte, size)
	return func() error { _, err := client.Write(out); return err },
		func() error { _, err := io.ReadFull(server, in); return err }
}

func linkMessages(inBuffers bool) func(*rig.Bubble, int) (send, receive func() error) {
	return func(b *rig.Bubble, size int) (send, receive func() error) {
		ctx := b.Context()
		near, far := testbed.Sockets(0)
		var client, server *conn.MessageConn
		require.NoError(b, rig.All(
			func() (err error) { client, err = b.Client.MessageClient(ctx, near); return err },
			func() (err error) { server, err = b.Server.MessageServer(ctx, far); return err },
		))
		require.True(b, client.Info().RDMA && server.Info().RDMA)
		if !inBuffers {
			out, in := make([]byte, size), make([]byte, size)
			return func() error { return client.Send(ctx, out) },
				func() error { _, err := server.ReceiveInto(ctx, in); return err }
		}
		send = func() error {
			body, err := b.Client.Alloc(size)
			return errors.Join(err, client.SendBuffer(ctx, nil, body))
		}
		return send, func() error {
			body, err := server.Receive(ctx)
			return errors.Join(err, body.Release())
		}
	}
}
