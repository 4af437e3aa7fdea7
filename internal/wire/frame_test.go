package wire

import (
	"encoding/hex"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The bytes in these tests are a promise to peers of other versions. If one has
// to change, so has Version.

func unhex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return b
}

func TestGoldenNumbers(t *testing.T) {
	assert.Equal(t, []Op{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11},
		[]Op{OpData, OpUpdate, OpGrant, OpAnnounce, OpTarget, OpWritten, OpVacated, OpRecall, OpReturn, OpPlaced, OpNote})
	assert.Equal(t, []Type{1, 2, 3, 4, 5, 6, 7, 8}, []Type{Data, Update, Fin, FinAck, Switch, Probe, Arrivals, Handshake})
	assert.Equal(t, []Flags{1, 2, 4, 8, 16, 32}, []Flags{AckNow, Blocked, MoreWaiting, Grants, Closed, Unread})
	assert.Equal(t, []int{1, 16, 8192, 32768}, []int{Version, TokenSize, MaxLine, MaxBody})
}

const (
	goldenHeader = "05 09 fe 80 04030201 14131211 24232221"
	goldenTarget = "0807060504030201 14131211 24232221"
	goldenRecord = "01 03 0201 00800000 1817161514131211 2827262524232221 3837363534333231"
)

func TestGoldenFrame(t *testing.T) {
	want := Header{Op: OpTarget, Flags: AckNow | Grants, Credits: 254, SlotSize: 128, Offset: 0x01020304, Ack: 0x11121314, Limit: 0x21222324}
	frame := make([]byte, HeaderSize)
	want.Put(frame)
	frame = AppendTarget(frame, 0x0102030405060708, 0x11121314, 0x21222324)
	require.Equal(t, unhex(t, goldenHeader+goldenTarget), frame)

	var got Header
	body, err := got.Parse(frame)
	require.NoError(t, err)
	assert.Equal(t, want, got)
	addr, key, size := Target(body)
	assert.Equal(t, []uint64{0x0102030405060708, 0x11121314, 0x21222324}, []uint64{addr, uint64(key), uint64(size)})

	assert.Equal(t, body[:8], AppendCount(nil, 0x0102030405060708))
	assert.Equal(t, uint64(0x0102030405060708), Count(body))
}

func TestGoldenRecord(t *testing.T) {
	want := Record{Type: Data, Flags: AckNow | Blocked, Epoch: 0x0102, Length: MaxBody,
		Offset: 0x1112131415161718, Ack: 0x2122232425262728, Limit: 0x3132333435363738}
	b := want.Append([]byte{0xff})
	require.Equal(t, unhex(t, "ff"+goldenRecord), b)
	var got Record
	require.NoError(t, got.Parse((*[RecordSize]byte)(b[1:])))
	assert.Equal(t, want, got)
}

func TestFrameMustHaveTheBodyOfItsType(t *testing.T) {
	bodies := map[Op]int{OpUpdate: 0, OpGrant: 0, OpAnnounce: 8, OpTarget: 16, OpWritten: 8, OpVacated: 8, OpRecall: 0, OpReturn: 0, OpPlaced: 8}
	for op := range 256 {
		for length := range HeaderSize + 20 {
			frame := append([]byte{byte(op), 0xff}, make([]byte, length)...)[:length]
			want, known := bodies[Op(op)]
			valid := known && length == HeaderSize+want || (Op(op) == OpData || Op(op) == OpNote) && length > HeaderSize
			_, err := new(Header).Parse(frame)
			require.Equal(t, valid, err == nil, "type %d in %d bytes: %v", op, length, err)
		}
	}
}

func TestRecordMustHaveTheBodyOfItsType(t *testing.T) {
	limits := map[Type]uint32{Data: MaxBody, Update: 0, Fin: 0, FinAck: 0, Switch: MaxBody, Probe: 0, Arrivals: 0, Handshake: MaxBody, Tail: MaxBody, Mark: 0}
	for typ := range 256 {
		for _, length := range []uint32{0, 1, MaxBody, MaxBody + 1, math.MaxUint32} {
			r := Record{Type: Type(typ), Flags: 0xff, Length: length}
			limit, known := limits[r.Type]
			err := r.Parse((*[RecordSize]byte)(r.Append(nil)))
			require.Equal(t, known && length <= limit, err == nil, "type %d with %d bytes: %v", typ, length, err)
		}
	}
}

func TestFlags(t *testing.T) {
	flags := AckNow.If(true) | Blocked.If(false) | Grants.If(true)
	assert.Equal(t, []bool{true, false, true}, []bool{flags.Has(AckNow), flags.Has(Blocked), flags.Has(Grants)})
}

func TestFramesDoNotAllocate(t *testing.T) {
	frame, record := unhex(t, goldenHeader+goldenTarget), unhex(t, goldenRecord)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		var h Header
		_, _ = h.Parse(frame)
		h.Put(frame)
		var r Record
		_ = r.Parse((*[RecordSize]byte)(record))
		r.Append(record[:0])
	}))
}

// An offset up to 2 GiB ahead is restored, and one as far behind is stale.
func FuzzWiden(f *testing.F) {
	for _, known := range []uint64{0, 1<<31 - 1, 1<<32 - 1, 1 << 32, 5<<32 + 7} {
		for _, distance := range []int32{0, 1, -1, math.MaxInt32, math.MinInt32} {
			f.Add(known, distance)
		}
	}
	f.Fuzz(func(t *testing.T, known uint64, distance int32) {
		offset := known + uint64(distance)
		if distance < 0 {
			require.Equal(t, known, Widen(uint32(offset), known))
		} else {
			require.Equal(t, offset, Widen(uint32(offset), known))
		}
	})
}

// A frame that is taken can be decoded in full, and encodes to the same bytes.
func FuzzFrame(f *testing.F) {
	f.Add(unhex(f, goldenHeader+goldenTarget))
	for op := range OpReturn + 2 {
		for _, body := range []int{0, 8} {
			f.Add(append([]byte{byte(op)}, make([]byte, HeaderSize-1+body)...))
		}
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var h Header
		body, err := h.Parse(frame)
		if err != nil {
			return
		}
		again := make([]byte, HeaderSize)
		h.Put(again)
		switch h.Op {
		case OpData, OpNote:
			again = append(again, body...)
		case OpAnnounce, OpWritten, OpVacated, OpPlaced:
			again = AppendCount(again, Count(body))
		case OpTarget:
			addr, key, size := Target(body)
			again = AppendTarget(again, addr, key, size)
		}
		require.Equal(t, frame, again)
	})
}

func FuzzRecord(f *testing.F) {
	f.Add(unhex(f, goldenRecord))
	f.Fuzz(func(t *testing.T, data []byte) {
		var b [RecordSize]byte
		copy(b[:], data)
		var r Record
		if r.Parse(&b) == nil {
			require.LessOrEqual(t, r.Length, uint32(MaxBody))
			require.Equal(t, b[:], r.Append(nil))
		}
	})
}
