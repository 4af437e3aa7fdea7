package wire

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoteLayout(t *testing.T) {
	note := Note{Kind: NoteLine, Key: 0x04030201, Serial: 5, Value: 6, Text: []byte("ab")}
	assert.Equal(t, []byte{2, 1, 2, 3, 4, 5, 0, 0, 0, 6, 0, 0, 0, 'a', 'b'}, note.Append(nil))
	assert.Equal(t, []NoteKind{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, []NoteKind{
		NoteWant, NoteLine, NoteAsk, NoteForget, NoteDown, NoteReady, NoteAlias, NoteRefuse, NoteConfirm, NoteConfirmed, NoteMarker})
	assert.LessOrEqual(t, HeaderSize+noteSize+MaxNoteText, 512)
}

func TestBadNotesAreRefused(t *testing.T) {
	for _, body := range [][]byte{
		{byte(NoteReady)}, (&Note{}).Append(nil), (&Note{Kind: NoteMarker + 1}).Append(nil),
		(&Note{Kind: NoteAsk, Text: []byte{0}}).Append(nil), (&Note{Kind: NoteLine, Text: make([]byte, MaxNoteText+1)}).Append(nil),
	} {
		_, err := ParseNote(body)
		assert.Error(t, err, "%v", body)
	}
}

func FuzzNote(f *testing.F) {
	f.Add((&Note{Kind: NoteAsk, Key: 1, Serial: 2, Value: 3}).Append(nil))
	f.Add((&Note{Kind: NoteWant, Text: []byte("mlx5_0:1")}).Append(nil))
	f.Fuzz(func(t *testing.T, body []byte) {
		if note, err := ParseNote(body); err == nil {
			require.Equal(t, len(body), note.Size())
			require.True(t, bytes.Equal(body, note.Append(nil)))
		}
	})
}
