package rdma

import (
	"context"
	"fmt"
	"reflect"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// complaint calls a method with zero arguments. It returns the text of the error or the
// panic, which must not be the runtime's.
func complaint(t *testing.T, receiver reflect.Value, name string) (text string) {
	f := receiver.MethodByName(name)
	in := make([]reflect.Value, f.Type().NumIn())
	for i := range in {
		in[i] = reflect.Zero(f.Type().In(i))
	}
	defer func() {
		if p := recover(); p != nil {
			_, bare := p.(runtime.Error)
			assert.False(t, bare, "%v.%s: %v", receiver.Type(), name, p)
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

func TestNilAndZeroReceiversAreNamed(t *testing.T) {
	for _, zero := range []any{
		new(Host), new(QueuePair), new(Listener), new(Request), new(Memory), new(Pin), new(Buffer), new(Target),
		new(OpError), new(MemoryError), new(CompletionError),
	} {
		kind := reflect.TypeOf(zero)
		for i := range kind.NumMethod() {
			name := kind.Method(i).Name
			complaint(t, reflect.ValueOf(zero), name)
			if text := complaint(t, reflect.Zero(kind), name); name != "Error" {
				assert.Contains(t, text, "nil or zero "+kind.Elem().Name(), name)
			}
		}
	}
}

func TestNilArgumentsAreRefusedWithoutEffect(t *testing.T) {
	onMLX5(t, func(r *rig) {
		client, server := r.connect()
		tried := 0
		for _, receiver := range []reflect.Value{reflect.ValueOf(client.QueuePair), reflect.ValueOf(client.Host())} {
			for i := range receiver.NumMethod() {
				if f := receiver.Method(i).Type(); f.NumIn() > 0 && f.In(0) == reflect.TypeFor[context.Context]() {
					assert.Contains(t, complaint(t, receiver, receiver.Type().Method(i).Name), "nil context")
					tried++
				}
			}
		}
		assert.GreaterOrEqual(t, tried, 4)
		for name, missing := range map[string]string{"Pin": "Memory", "Grant": "Memory", "Bind": "Target"} {
			assert.Contains(t, complaint(t, reflect.ValueOf(client.QueuePair), name), "nil or zero "+missing)
		}
		client.sendTo(server, Chunk, pattern(100))
	})
}

func TestListenerWithoutAHandlerRejects(t *testing.T) {
	onMLX5(t, func(r *rig) {
		l := r.server.Listen(0, Options{}, nil)
		defer l.Close()
		to := r.endpoints(l)[0]
		client, err := r.own(r.client.Resolve(r.ctx, to.Addr, Options{}))
		require.NoError(t, err)
		assert.ErrorIs(t, client.Connect(r.ctx, nil, to.MTU), ErrRejected)
	})
}
