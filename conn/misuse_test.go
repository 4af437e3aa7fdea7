package conn_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"reflect"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// functions are the exported functions that take something that can be nil.
var functions = map[string]any{
	"DialContext": conn.DialContext, "InfoOf": conn.InfoOf, "StatsOf": conn.StatsOf, "WriteBuffers": conn.WriteBuffers,
	"Accumulate": conn.Accumulate[int64], "GetAccumulate": conn.GetAccumulate[int64],
}

func methodsOf(receivers ...any) map[string]reflect.Value {
	methods := map[string]reflect.Value{}
	for _, receiver := range receivers {
		v := reflect.ValueOf(receiver)
		for i := range v.NumMethod() {
			methods[fmt.Sprintf("%T.%s", receiver, v.Type().Method(i).Name)] = v.Method(i)
		}
	}
	return methods
}

// complaint calls f with the first of args that fits each parameter, or else with its
// zero value. It returns the text of the error or the panic, which must not be the runtime's.
func complaint(t *testing.T, name string, f reflect.Value, args ...any) (text string) {
	in := make([]reflect.Value, f.Type().NumIn())
	for i := range in {
		in[i] = reflect.Zero(f.Type().In(i))
		for _, arg := range args {
			if reflect.TypeOf(arg).AssignableTo(f.Type().In(i)) {
				in[i] = reflect.ValueOf(arg)
				break
			}
		}
	}
	if f.Type().IsVariadic() {
		in = in[:len(in)-1]
	}
	defer func() {
		if p := recover(); p != nil {
			_, bare := p.(runtime.Error)
			assert.False(t, bare, "%s: %v", name, p)
			text = fmt.Sprint(p)
		}
	}()
	for _, out := range f.Call(in) {
		if err, ok := out.Interface().(error); ok {
			return err.Error()
		}
	}
	return ""
}

func returnsError(f reflect.Value) bool {
	n := f.Type().NumOut()
	return n > 0 && f.Type().Out(n-1) == reflect.TypeFor[error]()
}

func TestNilAndZeroReceiversAreNamed(t *testing.T) {
	for _, zero := range []any{new(conn.Transport), new(conn.MessageConn), new(conn.MessageListener), new(conn.Window)} {
		kind := reflect.TypeOf(zero)
		for _, receiver := range []any{zero, reflect.Zero(kind).Interface()} {
			for name, method := range methodsOf(receiver) {
				socket, _ := net.Pipe()
				text := complaint(t, name, method, t.Context(), "tcp", socket, testbed.NewSocketListener())
				if returnsError(method) || text != "" {
					assert.Contains(t, text, "nil or zero "+kind.Elem().Name(), name)
				}
				complaint(t, name, method)
			}
		}
	}
}

func TestZeroArgumentsCauseNoBarePanic(t *testing.T) {
	for name, f := range functions {
		complaint(t, name, reflect.ValueOf(f))
		complaint(t, name, reflect.ValueOf(f), t.Context())
	}
	for name, method := range methodsOf(conn.Buffer{}, new(conn.Handle), new(conn.FallbackError), new(conn.ShortBufferError)) {
		complaint(t, name, method)
	}
	for name, method := range methodsOf((*conn.FallbackError)(nil), (*conn.ShortBufferError)(nil)) {
		complaint(t, name, method)
	}
	assert.ErrorContains(t, (*conn.Handle)(nil).UnmarshalBinary(goldenHandle), "nil *Handle")
}

func TestNilContextIsRefusedWithoutEffect(t *testing.T) {
	r := rig.NewMessageRig(rig.Simulate(t, simdev.MLX5(), conn.Config{}), true)
	client, server := r.Pair()
	window, handle := r.Open(server, r.Kept(r.Server, 1, 8), conn.MayGet|conn.MayPut|conn.MayUpdate)
	buffer := r.Alloc(r.Client, 2, 8)
	require.NoError(t, server.Send(r.Ctx, testbed.Bytes(3, 8)))

	calls := methodsOf(r.Client.Transport, client, window, buffer)
	for name, f := range functions {
		calls[name] = reflect.ValueOf(f)
	}
	tried := 0
	for name, f := range calls {
		if f.Type().NumIn() > 0 && f.Type().In(0) == reflect.TypeFor[context.Context]() {
			socket, _ := net.Pipe()
			choose := func([]byte, int) []byte { return make([]byte, 8) }
			assert.Contains(t, complaint(t, name, f, client, handle, buffer, conn.MayGet, socket, choose, make([]byte, 8)), "nil context", name)
			tried++
		}
	}
	assert.GreaterOrEqual(t, tried, 24)
	_, err := client.ReceiveFunc(r.Ctx, nil)
	assert.ErrorContains(t, err, "nil choose")

	got := make([]byte, 8)
	require.NoError(t, client.Get(r.Ctx, handle, 0, got))
	assert.NoError(t, rig.CheckBytes(got, 1, 8))
	assert.NoError(t, r.Expect(client, 3, 8))
	assert.NoError(t, client.SendBuffer(r.Ctx, nil, buffer))
	assert.NoError(t, r.Expect(server, 2, 8))
	assert.NoError(t, window.Revoke(r.Ctx))
}

func TestNilSocketsReadersAndWritersAreRefused(t *testing.T) {
	for _, medium := range []rig.Medium{rig.Simulated(simdev.MLX5()), rig.TCPOnly} {
		r := medium(t, conn.Config{})
		for _, socket := range []net.Conn{nil, (*net.TCPConn)(nil)} {
			_, err := r.Client.MessageClient(t.Context(), socket)
			assert.ErrorContains(t, err, "nil net.Conn")
			_, err = r.Client.MessageServer(t.Context(), socket)
			assert.ErrorContains(t, err, "nil net.Conn")
		}
		for _, l := range []net.Listener{nil, (*net.TCPListener)(nil)} {
			_, err := r.Client.Upgrade(l)
			assert.ErrorContains(t, err, "nil net.Listener")
		}
		client, server := r.Pair()
		require.NoError(t, testbed.Send(server, 1, 8, 8))
		_, err := client.(io.ReaderFrom).ReadFrom(nil)
		assert.ErrorContains(t, err, "nil io.Reader")
		_, err = client.(io.WriterTo).WriteTo(nil)
		assert.ErrorContains(t, err, "nil io.Writer")
		assert.NoError(t, testbed.Expect(client, 1, 8))
	}
}
