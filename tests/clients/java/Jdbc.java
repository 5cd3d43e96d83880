import java.net.URI;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;

/** pgjdbc with its default settings. Takes a postgres:// URL, and throws on a wrong answer. */
public final class Jdbc {
    private static final int ROWS = 20;

    private Jdbc() {}

    public static void main(String[] arguments) throws SQLException {
        URI url = URI.create(arguments[0]);
        String[] login = url.getUserInfo().split(":");
        String address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath();
        try (Connection connection = DriverManager.getConnection(address, login[0], login[1])) {
            writesInABatch(connection);
            readsByKeyPastThePrepareThreshold(connection);
            readsMetadata(connection);
            connection.setAutoCommit(false);
            listsInPieces(connection);
            rollsBackToASavepoint(connection);
        }
    }

    private static void writesInABatch(Connection connection) throws SQLException {
        try (Statement create = connection.createStatement()) {
            create.execute("CREATE TABLE jdbc_notes (shard_key varchar PRIMARY KEY, n int)");
        }
        try (PreparedStatement insert = connection.prepareStatement("INSERT INTO jdbc_notes VALUES (?, ?)")) {
            for (int n = 0; n < ROWS; n++) {
                insert.setString(1, "key" + n);
                insert.setInt(2, n);
                insert.addBatch();
            }
            expect(IntStream.of(insert.executeBatch()).sum(), ROWS);
        }
    }

    /** From its fifth run, the driver names the statement and asks for binary results. */
    private static void readsByKeyPastThePrepareThreshold(Connection connection) throws SQLException {
        try (PreparedStatement read = connection.prepareStatement("SELECT n FROM jdbc_notes WHERE shard_key = ?")) {
            for (int n = 0; n < ROWS; n++) {
                read.setString(1, "key" + n);
                expect(column(read.executeQuery(), "n"), List.of(n));
            }
        }
    }

    private static void readsMetadata(Connection connection) throws SQLException {
        ResultSet columns = connection.getMetaData().getColumns(null, "public", "jdbc_notes", null);
        expect(column(columns, "COLUMN_NAME"), List.of("shard_key", "n"));
    }

    private static void listsInPieces(Connection connection) throws SQLException {
        try (PreparedStatement list = connection.prepareStatement("SELECT n FROM jdbc_notes ORDER BY n")) {
            list.setFetchSize(3);
            ResultSet rows = list.executeQuery();
            expect(rows.getMetaData().getTableName(1), "jdbc_notes");
            expect(column(rows, "n"), IntStream.range(0, ROWS).boxed().toList());
        }
        connection.commit();
    }

    private static void rollsBackToASavepoint(Connection connection) throws SQLException {
        try (Statement statement = connection.createStatement()) {
            expect(statement.executeUpdate("UPDATE jdbc_notes SET n = 1"), ROWS);
            Savepoint savepoint = connection.setSavepoint();
            expect(statement.executeUpdate("DELETE FROM jdbc_notes"), ROWS);
            connection.rollback(savepoint);
            connection.commit();
            expect(column(statement.executeQuery("SELECT sum(n) FROM jdbc_notes"), "sum"), List.of((long) ROWS));
        }
    }

    private static List<Object> column(ResultSet rows, String name) throws SQLException {
        List<Object> values = new ArrayList<>();
        while (rows.next()) {
            values.add(rows.getObject(name));
        }
        return values;
    }

    private static void expect(Object found, Object expected) {
        if (!found.equals(expected)) {
            throw new AssertionError("found " + found + ", expected " + expected);
        }
    }
}
