package rdma

import (
	_ "embed"
	"reflect"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

//go:embed request.go
var requestSource string

func TestRequestFieldsAreDocumented(t *testing.T) {
	listed := regexp.MustCompile(`(?m)^//\t(\w+) +(\w+) +// .*\.$`)
	for name, actual := range map[string]reflect.Type{
		"Send": reflect.TypeFor[Send](), "Recv": reflect.TypeFor[Recv](),
		"Completion": reflect.TypeFor[Completion](), "Caps": reflect.TypeFor[Caps](),
	} {
		comment := regexp.MustCompile(`(//.*\n)+type ` + name + ` =`).FindString(requestSource)
		require.NotEmpty(t, comment, name)
		var want, got []string
		for _, field := range reflect.VisibleFields(actual) {
			if field.IsExported() {
				want = append(want, field.Name+" "+field.Type.Kind().String())
			}
		}
		for _, line := range listed.FindAllStringSubmatch(comment, -1) {
			got = append(got, line[1]+" "+line[2])
		}
		assert.Equal(t, want, got, name)
	}
}

func TestRequestConstantsMatchTheDriver(t *testing.T) {
	assert.Equal(t, verbs.OpWrite, OpWrite)
	assert.Equal(t, verbs.OpSend, OpSend)
	assert.Equal(t, verbs.OpRead, OpRead)
	assert.Equal(t, verbs.Signalled, Signalled)
	assert.Equal(t, verbs.Inline, Inline)
}
