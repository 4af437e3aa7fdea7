package speed

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// Both ends are in this process, so the allocations are those of both.

// A messageLoad sets up a connection, and returns one operation on it.
type messageLoad func(r *rig.MessageRig, a, b *conn.MessageConn, size int) func() error

// echoing has both ends use the same pair of calls, and makes a round trip.
func echoing(end func(r *rig.MessageRig, p *rig.Party, c *conn.MessageConn, size int) (send, receive func() error)) messageLoad {
	return func(r *rig.MessageRig, a, b *conn.MessageConn, size int) func() error {
		send, receive := end(r, r.Client, a, size)
		answer, listen := end(r, r.Server, b, size)
		echoed := rig.Start(func() (err error) {
			for err == nil {
				if err = listen(); err == nil {
					err = answer()
				}
			}
			return err
		})
		r.Cleanup(func() { b.Close(); _ = echoed() })
		return func() error { return errors.Join(send(), receive()) }
	}
}

func onWindow(op func(r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, local conn.Buffer) error) messageLoad {
	return func(r *rig.MessageRig, a, b *conn.MessageConn, size int) func() error {
		_, h := r.Expose(b, size, rig.MayAll)
		local := r.Kept(r.Client, 1, size)
		return func() error { return errors.Join(op(r, a, h, local), a.Flush(r.Ctx)) }
	}
}

var messageLoads = []struct {
	name  string
	sizes []int
	load  messageLoad
}{
	{"ReceiveInto", []int{64, 32 * KiB, MiB}, echoing(func(r *rig.MessageRig, _ *rig.Party, c *conn.MessageConn, size int) (send, receive func() error) {
		p := make([]byte, size)
		return func() error { return c.Send(r.Ctx, p) }, func() error { _, err := c.ReceiveInto(r.Ctx, p); return err }
	})},
	{"Receive", []int{64, MiB}, echoing(func(r *rig.MessageRig, _ *rig.Party, c *conn.MessageConn, size int) (send, receive func() error) {
		p := make([]byte, size)
		return func() error { return c.Send(r.Ctx, p) }, func() error { b, err := c.Receive(r.Ctx); return errors.Join(err, b.Release()) }
	})},
	{"ReceiveBuffer", []int{64 * KiB, MiB}, echoing(func(r *rig.MessageRig, p *rig.Party, c *conn.MessageConn, size int) (send, receive func() error) {
		header, source, sink := make([]byte, 64), r.Kept(p, 1, size), r.Kept(p, 0, size)
		return func() error { return c.SendBuffer(r.Ctx, header, rig.Whole(source)) }, func() error {
			b, err := c.ReceiveBuffer(r.Ctx, func([]byte, int) conn.Buffer { return rig.Whole(sink) })
			return errors.Join(err, b.Release())
		}
	})},
	{"Put", []int{64, MiB}, onWindow(func(r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, local conn.Buffer) error {
		return c.Put(r.Ctx, h, 0, local.Bytes())
	})},
	{"PutBuffer", []int{MiB}, onWindow(func(r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, local conn.Buffer) error {
		return c.PutBuffer(r.Ctx, h, 0, rig.Whole(local))
	})},
	{"Get", []int{64, MiB}, onWindow(func(r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, local conn.Buffer) error {
		return c.Get(r.Ctx, h, 0, local.Bytes())
	})},
	{"FetchAdd", []int{8}, onWindow(func(r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, _ conn.Buffer) error {
		_, err := c.FetchAdd(r.Ctx, h, 0, 1)
		return err
	})},
}

func benchmarkMessages(b *testing.B, newRig func(*testing.B) *rig.Rig) {
	for _, load := range messageLoads {
		for _, size := range load.sizes {
			for _, kind := range []string{"background", "cancellable"} {
				b.Run(fmt.Sprintf("%s/%d/%s", load.name, size, kind), func(b *testing.B) {
					r := rig.Unhurried(rig.NewMessageRig(newRig(b), false))
					if kind == "background" {
						r.Ctx = context.Background()
					}
					client, server := r.Pair()
					op := load.load(r, client, server, size)
					for range 20 { // Loans and registrations settle.
						require.NoError(b, op())
					}
					b.ReportAllocs()
					for b.Loop() {
						if err := op(); err != nil {
							b.Fatal(err)
						}
					}
				})
			}
		}
	}
}

func BenchmarkSimulatedMessages(b *testing.B) {
	benchmarkMessages(b, func(b *testing.B) *rig.Rig {
		return rig.Simulate(b, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Spin: -1})
	})
}

func BenchmarkTCPMessages(b *testing.B) {
	benchmarkMessages(b, func(b *testing.B) *rig.Rig { return rig.OnDevice(b, "", conn.Config{Mode: conn.TCPOnly}) })
}

func BenchmarkDeviceMessages(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		b.Run(device, func(b *testing.B) {
			benchmarkMessages(b, func(b *testing.B) *rig.Rig { return rig.OnDevice(b, device, rig.Strict) })
		})
	}
}
